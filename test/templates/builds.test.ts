import { afterAll, expect, test } from 'bun:test'
import { randomBytes } from 'node:crypto'
import { existsSync, readdirSync, symlinkSync } from 'node:fs'
import { join } from 'node:path'
import { Sandbox, Template, waitForPort } from 'e2b'
import { Server } from '../support/server.ts'
import { until } from '../support/until.ts'
import { digestOf, tarOf } from './images.ts'
import { failureOf, Workbench } from './workbench.ts'

const server = await new Server(['--workers', '2']).start()
const bench = new Workbench(server)
afterAll(() => server.close().finally(() => bench.close()))

const big = randomBytes(3_000_000)
bench.write('app/big.bin', big)
bench.write('app/sub dir/é $x.txt', 'odd')
bench.write('one.txt', 'one')
bench.write('two.txt', 'two')
symlinkSync('/etc/hostname', join(bench.folder, 'app/link'))

const project = (last = 'true') =>
  bench
    .template()
    .fromBaseImage()
    .setEnvs({ PATH: '/opt/tools:$PATH', WORDS: 'a "b" `c`' })
    .setUser('builder')
    .setWorkdir('/srv/app')
    .copy('app', '.')
    .copy('*.txt', '/srv/texts/', { user: 'root', mode: 0o600 })
    .runCmd('head -c8 /dev/urandom | base64 | tee token; echo "$WORDS" > words')
    .runCmd(last)
    .setStartCmd('head -c27 /dev/urandom | base64 > started; exec python3 -m http.server 8000', waitForPort(8000))

const raw = async (name: string) => (await server.api('POST', '/v3/templates', { name })).body
const builtImages = () =>
  existsSync(join(server.dataDir, 'images')) ? readdirSync(join(server.dataDir, 'images')) : []

test('steps run as their user in their folder, and files arrive byte for byte', async () => {
  await bench.build(project(), 'project', { cpuCount: 1, memoryMB: 512 })
  const sandbox = await bench.create('project')
  const facts = `whoami; pwd; echo $PATH | cut -d: -f1-2; cat words sub*/*; echo; readlink link; stat -c '%n %U %a' big.bin /srv/texts/*`
  expect((await sandbox.commands.run(facts)).stdout.trim().split('\n')).toEqual([
    ...['builder', '/srv/app', '/opt/tools:/usr/local/sbin', 'a "b" `c`', 'odd', '/etc/hostname'],
    ...['big.bin builder 644', '/srv/texts/one.txt root 600', '/srv/texts/two.txt root 600'],
  ])
  expect(digestOf(await sandbox.files.read('/srv/app/big.bin', { format: 'bytes' }))).toBe(digestOf(big))
  expect(bench.log).toContain((await sandbox.files.read('/srv/app/token')).trim())
  expect(await sandbox.getInfo()).toMatchObject({ cpuCount: 1, memoryMB: 512, name: 'project' })
  await sandbox.kill()
  expect(server.guests()).toEqual([])
}, 240_000)

test('the start command is in the snapshot, and runs anew in a sandbox of another size', async () => {
  const read = 'curl -sS 127.0.0.1:8000/started'
  const started = await bench.output('project', read)
  expect(await bench.output('project', read)).toBe(started)

  const create = () =>
    fetch(`${server.url}/sandboxes`, {
      method: 'POST',
      headers: { 'x-api-key': server.key, 'idempotency-key': 'larger' },
      body: JSON.stringify({ templateID: 'project', memoryMB: 768 }),
    }).then((response) => response.json())
  const { sandboxID } = await create()
  await Sandbox.pause(sandboxID, server.client)
  expect(await create()).toMatchObject({ sandboxID })
  const larger = await Sandbox.connect(sandboxID, server.client)
  const own = (await larger.commands.run(read)).stdout.trim()
  expect([own.length, own === started, (await larger.getInfo()).memoryMB]).toEqual([36, false, 768])
  await larger.kill()
  const tooLarge = await server.api('POST', '/sandboxes', { templateID: 'project', memoryMB: 1 << 20 })
  expect([tooLarge.status, tooLarge.body.message]).toEqual([400, expect.stringContaining('--max-memory-mib')])
})

test('the start command runs again, once, after a boot from a saved disk', async () => {
  const sandbox = await bench.create('project')
  const served = async (from: Sandbox) => (await from.commands.run('curl -sS 127.0.0.1:8000/started')).stdout
  const before = await served(sandbox)
  await sandbox.pause({ keepMemory: false })
  const after = await served(await sandbox.connect())
  expect([after.length, after === before, await served(await sandbox.connect())]).toEqual([37, false, after])

  await sandbox.files.write('/srv/app/mine', 'kept')
  const { snapshotID } = (await server.api('POST', `/sandboxes/${sandbox.sandboxId}/snapshots`, { memory: false })).body
  expect(await bench.output(snapshotID, 'curl -sS 127.0.0.1:8000/mine')).toBe('kept')
  await Sandbox.deleteSnapshot(snapshotID, server.client)

  await sandbox.commands.run('rm /usr/bin/python3', { user: 'root' })
  await sandbox.pause({ keepMemory: false })
  expect(await (await sandbox.connect()).files.read('/srv/app/mine')).toBe('kept')
  const failed = { kind: 'start_failed', message: expect.stringContaining('exit code 127') }
  expect(await server.events(sandbox)).toContainEqual(expect.objectContaining(failed))
  await sandbox.kill()
})

test('an unchanged build runs nothing, and a failed one keeps its predecessor in use', async () => {
  const token = await bench.output('project', 'cat token')
  await bench.build(project(), 'project', { cpuCount: 1, memoryMB: 512 })
  expect(bench.log.filter((line) => line.startsWith('CACHED')).length).toBe(8)

  const failure = await failureOf(bench.build(project('cat token; echo broken >&2; exit 3'), 'project'))
  expect(failure).toMatch(/^step 7: the command failed with exit code 3:\n/)
  expect(failure.split('\n').slice(1).sort()).toEqual([token, 'broken'].sort())
  expect(await bench.output('project', 'cat token')).toBe(token)
})

test('a start command that fails ends the build, with its output', async () => {
  const template = bench.template().fromBaseImage().setStartCmd('echo no port; exit 4', waitForPort(1))
  expect(await failureOf(bench.build(template, 'broken'))).toBe('the start command failed with exit code 4:\nno port')
  expect([await Template.exists('broken', server.client), await failureOf(bench.create('broken'))]).toEqual([
    true,
    expect.stringContaining('was not found'),
  ])
})

test('tags name builds, and move', async () => {
  const version = (number: string) => bench.template().fromBaseImage().setEnvs({ VERSION: number })
  const first = await bench.build(version('1'), 'tagged:v1')
  await bench.build(version('2'), 'tagged', { tags: ['v2', 'default'] })
  await Template.assignTags('tagged:v1', 'stable', server.client)
  await Template.removeTags('tagged', 'v1', server.client)
  const tags = await Template.getTags(first.templateId, server.client)
  expect(tags.map(({ tag, buildId }) => [tag, buildId === first.buildId])).toEqual([
    ['default', false],
    ['stable', true],
    ['v2', false],
  ])
  for (const [name, number] of Object.entries({ tagged: '2', 'tagged:stable': '1', [`tagged:${first.buildId}`]: '1' }))
    expect(await bench.output(name, 'echo $VERSION')).toBe(number)
  expect(await failureOf(bench.create('tagged:v1'))).toContain('was not found')
  const listed = (await server.api('GET', '/templates')).body
  expect(listed).toContainEqual(expect.objectContaining({ names: ['tagged'], buildCount: 2, buildStatus: 'ready' }))
})

test("another tenant has none of a tenant's templates, cache, uploads or logs", async () => {
  const apiKey = (await server.api('POST', '/berth/v1/keys', { tenant: 'other' })).body.key
  const step = bench.template().fromBaseImage().runCmd('true')
  const { templateId, buildId } = await bench.build(step, 'mine', { cpuCount: 1 })
  for (const [method, path] of [
    ['GET', `/templates/${templateId}/builds/${buildId}/status`],
    ['GET', `/templates/${templateId}/files/abc`],
    ['GET', `/templates/${templateId}/tags`],
    ['DELETE', '/templates/mine'],
  ] as const)
    expect((await server.api(method, path, undefined, apiKey)).status).toBe(404)
  expect(await failureOf(bench.build(bench.template().fromTemplate('mine'), 'copy', { apiKey }))).toContain('not found')
  await failureOf(bench.build(bench.template().fromBaseImage().runCmd('true').runCmd('false'), 'mine', { apiKey }))
  expect(bench.log).toContain('[1/2] RUN true')

  const { url } = (await server.api('GET', `/templates/${templateId}/files/abc`)).body
  expect((await fetch(url, { method: 'PUT', body: 'x' })).status).toBe(200)
  expect((await fetch(url.replace('/abc', '/abd'), { method: 'PUT', body: 'x' })).status).toBe(403)
  const present = async (key: string) =>
    (await server.api('GET', '/templates/mine/files/abc', undefined, key)).body.present
  expect([await present(server.key), await present(apiKey)]).toEqual([true, false])
  await server.api('DELETE', '/berth/v1/build-cache', undefined, apiKey)
}, 240_000)

test.each([
  ['a parent', [{ name: '../../../etc/escaped' }]],
  ['a link', [{ name: 'out', link: '/etc' }, { name: 'out/escaped' }]],
])('an upload that leaves its root by %s is refused', async (_, members) => {
  const { templateID, buildID } = await raw('escaping')
  const filesHash = digestOf(tarOf(members)).slice(7)
  await fetch((await server.api('GET', `/templates/${templateID}/files/${filesHash}`)).body.url, {
    method: 'PUT',
    body: tarOf(members),
  })
  const steps = [{ type: 'COPY', args: ['.', '/app'], filesHash }]
  await server.api('POST', `/v2/templates/${templateID}/builds/${buildID}`, { fromTemplate: 'base', steps })
  const reason = async () => (await server.api('GET', `/templates/${templateID}/builds/${buildID}/status`)).body.reason
  await until(reason)
  expect(await reason()).toEqual({ step: '1', message: expect.stringMatching(/tar: .*escaped/) })
})

test.each(['stop', 'crash'])('a %s fails the build under way, and leaves no sandbox of it', async (how) => {
  const slow = bench.template().fromBaseImage().runCmd('echo begun; sleep 600')
  const build = await Template.buildInBackground(slow, 'slow', server.client)
  const status = () => Template.getBuildStatus(build, server.client)
  await until(async () => (await status()).logEntries.some(({ message }) => message === 'begun'))
  if (how === 'stop') await server.stop().then(() => server.start())
  else process.kill(server.pidOf('control'), 'SIGKILL')
  await until(async () => (await status().catch(() => undefined))?.status === 'error')
  expect((await status()).reason?.message).toContain('build again')
  expect((await server.api('GET', '/v2/sandboxes')).body).toEqual([])
})

test('an image outlives its template while a sandbox or snapshot needs it, and no longer', async () => {
  const sandbox = await bench.create('project')
  const token = await sandbox.files.read('/srv/app/token')
  const { snapshotId } = await sandbox.createSnapshot()
  await sandbox.pause()
  for (const name of ['project', 'mine']) expect((await server.api('DELETE', `/templates/${name}`)).status).toBe(204)
  await server.api('DELETE', '/berth/v1/build-cache')
  await until(() => builtImages().length === 1)

  await sandbox.connect()
  await server.move(sandbox)
  expect(await sandbox.files.read('/srv/app/token')).toBe(token)
  await sandbox.kill()
  expect(await bench.output(snapshotId, 'cat token')).toBe(token.trim())
  const digest = builtImages()[0]?.split('.')[1] ?? ''
  await Sandbox.deleteSnapshot(snapshotId, server.client)
  await until(() => builtImages().length === 0)
  expect(existsSync(join(server.dataDir, 'artifacts', digest))).toBe(false)
})
