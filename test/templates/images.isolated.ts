import { afterAll, expect, test } from 'bun:test'
import { readFileSync } from 'node:fs'
import { join } from 'node:path'
import { parseEnv } from 'node:util'
import { waitForPort } from 'e2b'
import { HIDDEN, Lab } from '../support/egress-lab.ts'
import { E2B_CLI } from './e2b-cli.ts'
import { digestOf, layerOf, Registry, rootLayer } from './images.ts'
import { failureOf, Workbench } from './workbench.ts'

const lab = await Lab.start()
const server = await lab.startServer('--workers', '1', '--disk-mib', '256', '--max-disk-mib', '512')
const [bench, registry] = [new Workbench(server), new Registry()]
const port = await lab.http(registry.serve)
const image = (name: string) => `http://a.test:${port}/${name}`
const busybox = await rootLayer('busybox')
afterAll(async () => {
  bench.close()
  await server.close().finally(() => lab.close())
})

test('a Dockerfile builds on a Debian image of several layers, from a registry that needs a password', async () => {
  const more = layerOf([{ name: 'etc/.wh.issue' }, { name: 'opt/upper', content: 'upper\n' }])
  registry.add('private/debian', [await rootLayer('debian'), more], ['PATH=/opt/bin:/usr/local/bin:/usr/bin', 'A=b=c'])
  const refused = await failureOf(bench.build(bench.template().fromImage(image('private/debian')), 'debian'))
  expect(refused).toMatch(/authentication required|unauthorized/)

  await bench.build(bench.template().fromImage(image('private/debian'), Registry.credentials), 'debian')
  expect(bench.log.join()).not.toContain('secret')
  bench.write('hello.sh', '#!/bin/sh\necho "hello $WHO"\n', 0o755)
  const dockerfile = `FROM ${image('private/debian')}
ENV WHO=world
COPY hello.sh /opt/bin/hello
RUN hello > /greeting
WORKDIR /srv/app`
  await bench.build(bench.template().fromDockerfile(dockerfile), 'app')
  expect(bench.log).toContain(`CACHED FROM ${image('private/debian')}`)
  const facts =
    'cat /greeting /opt/upper; hello; echo $A; ls /etc/issue* ; whoami; pwd; sudo whoami; grep -r secret /.berth/work'
  expect((await bench.output('app', `${facts} || true`)).split('\n')).toEqual([
    ...['hello world', 'upper', 'hello world', 'b=c', '/etc/issue.net'],
    ...['user', '/srv/app', 'root'],
  ])
})

test('a busybox image, with no libc, bash or accounts, serves commands and a start command', async () => {
  registry.add('busybox', [busybox])
  const template = bench.template().fromImage(image('busybox')).runCmd('echo served > index.html')
  await bench.build(template.setStartCmd('httpd -f -p 8000 -h /home/user', waitForPort(8000)), 'small')
  expect(await bench.output('small', 'ls /lib /usr/lib 2>/dev/null; wget -qO- 127.0.0.1:8000; whoami')).toBe(
    'served\nuser',
  )
})

test('users come by number or variable, and a pattern with one match is copied as a file', async () => {
  registry.add('busybox', [busybox])
  bench.write('target/app-1.jar', 'jar')
  const dockerfile = `FROM ${image('busybox')}
ARG OWNER=app
USER $OWNER:$OWNER
COPY --chown=$OWNER:$OWNER target/*.jar /srv/app.jar
USER 4242
WORKDIR /work`
  await bench.build(bench.template().fromDockerfile(dockerfile), 'users')
  const facts = 'id -u; stat -c "%U %F" /srv/app.jar; stat -c %u .'
  expect(await bench.output('users', facts)).toBe('4242\napp regular file\n4242')
})

test('an image is built from an archive that was uploaded', async () => {
  registry.add('saved', [busybox, layerOf([{ name: 'from', content: 'an archive' }])])
  const upload = { method: 'PUT', headers: { 'x-api-key': server.key }, body: registry.archive('saved') }
  expect((await fetch(`${server.url}/berth/v1/archives/saved`, upload)).status).toBe(200)
  await bench.build(bench.template().fromImage('archive:saved'), 'saved')
  expect(await bench.output('saved', 'cat /from')).toBe('an archive')
})

test('a layer that fails its digest, or expands past the limit, is refused', async () => {
  const layer = layerOf([{ name: 'file', content: 'honest' }])
  registry.add('forged', [layer])
  registry.blobs.set(digestOf(layer), layerOf([{ name: 'file', content: 'forged' }]))
  expect(await failureOf(bench.build(bench.template().fromImage(image('forged')), 'bad'))).toMatch(/digest/i)

  registry.add('bomb', [layerOf([{ name: 'zeros', content: Buffer.alloc(600 << 20) }])])
  expect(await failureOf(bench.build(bench.template().fromImage(image('bomb')), 'bad'))).toMatch(/no space left/i)
})

test('a layer that reaches out of its root is refused', async () => {
  registry.add('escaping', [busybox, layerOf([{ name: '../../tools/bin/cp', content: 'escaped' }])])
  expect(await failureOf(bench.build(bench.template().fromImage(image('escaping')), 'bad'))).toMatch(/outside its root/)
})

test('pulls and steps obey the egress policy', async () => {
  lab.arrivals.length = 0
  expect(await failureOf(bench.build(bench.template().fromImage(`http://${HIDDEN}:${port}/busybox`), 'bad'))).toMatch(
    /pull failed/,
  )
  const fetching = (host: string) =>
    bench.template().fromImage(image('busybox')).runCmd(`wget -qO- http://${host}:${port}/v2/busybox/manifests/latest`)
  expect(await failureOf(bench.build(fetching(HIDDEN), 'bad'))).toMatch(/step 1: the command failed/)
  expect(lab.arrivals).toEqual([])
  await bench.build(fetching('a.test'), 'allowed')
  expect(bench.log.join()).toContain('schemaVersion')
})

test("E2B's command line builds a template, and runs a sandbox of it", async () => {
  const env = { ...parseEnv(readFileSync(join(server.dataDir, 'env'), 'utf8')), HOME: bench.folder, NO_COLOR: '1' }
  const e2b = async (words: string) =>
    (await Bun.$`${process.execPath} ${E2B_CLI} ${words.split(' ')}`.env(env).cwd(bench.folder).text()).trim()
  registry.add('busybox', [busybox])
  bench.write('Dockerfile', `FROM ${image('busybox')}\nRUN echo built > /note\n`)
  await e2b('template create by-hand --memory-mb 512')
  expect(await e2b('template list')).toContain('by-hand')

  await e2b('sandbox create by-hand --detach')
  const [{ sandboxId }] = JSON.parse(await e2b('sandbox list --format json'))
  for (const verb of ['pause', 'resume']) await e2b(`sandbox ${verb} ${sandboxId}`)
  expect(await e2b(`sandbox exec ${sandboxId} cat /note`)).toBe('built')
  expect(await e2b(`sandbox info ${sandboxId}`)).toContain('512')
  await e2b(`sandbox kill ${sandboxId}`)
  await e2b('template delete by-hand --yes')
  expect([await e2b('template list'), server.guests()]).toEqual([expect.not.stringContaining('by-hand'), []])
})
