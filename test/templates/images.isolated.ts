import { afterAll, expect, test } from 'bun:test'
import { readFileSync } from 'node:fs'
import { join } from 'node:path'
import { parseEnv } from 'node:util'
import { Template, waitForPort } from 'e2b'
import { GATEWAY_ADDRESS } from '../../src/wire/egress.ts'
import { A, HIDDEN, Lab } from '../support/egress-lab.ts'
import { until } from '../support/until.ts'
import { E2B_CLI } from './e2b-cli.ts'
import { imageArchive, layerOf, rootLayer } from './images.ts'
import { Registry } from './registry.ts'
import { failureOf, Workbench } from './workbench.ts'

const lab = await Lab.start()
const flags = '--workers 1 --disk-mib 256 --max-disk-mib 512 --local-registry 5000'
const server = await lab.startServer(...flags.split(' '))
const [bench, registry] = [new Workbench(server), new Registry(lab.folder)]
afterAll(async () => {
  bench.close()
  registry.signal('SIGKILL')
  await server.close().finally(() => lab.close())
})
await Promise.all([Registry.LOCAL, `${A}:5001`].map((address) => registry.serve(address)))
const image = (name: string) => `localhost:5000/${name}`
const busybox = await rootLayer('busybox')
const busyboxDigest = await registry.push('busybox', [busybox])

test('a Dockerfile builds on a Debian image of several layers, from a registry on loopback', async () => {
  const more = layerOf([{ name: 'etc/.wh.issue' }, { name: 'opt/upper', content: 'upper\n' }])
  await registry.push('debian', [await rootLayer('debian'), more], ['PATH=/opt/bin:/usr/local/bin:/usr/bin', 'A=b=c'])
  bench.write('hello.sh', '#!/bin/sh\necho "hello $WHO"\n', 0o755)
  const dockerfile = `ARG REGISTRY=localhost:5000
FROM \${REGISTRY}/debian AS app
ENV WHO=world \\
    UNUSED="a b"
COPY hello.sh /opt/bin/hello
RUN set -eu; \\
    # A comment between two lines.
    hello > /greeting
RUN ["/bin/sh", "-c", "echo 'exec $form' >> /greeting"]
WORKDIR /srv/app`
  await bench.build(bench.template().fromDockerfile(dockerfile), 'app')
  const facts = 'cat /greeting /opt/upper; hello; echo $A; ls /etc/issue* ; whoami; pwd; sudo whoami'
  expect((await bench.output('app', facts)).split('\n')).toEqual([
    ...['hello world', 'exec $form', 'upper', 'hello world', 'b=c', '/etc/issue.net'],
    ...['user', '/srv/app', 'root'],
  ])
})

test("a registry's password is used, and kept nowhere", async () => {
  const guarded = `http://a.test:5001/busybox:latest@${busyboxDigest}`
  const refused = await failureOf(bench.build(bench.template().fromImage(guarded), 'guarded'))
  expect(refused).toMatch(/authentication required|unauthorized/)
  await bench.build(bench.template().fromImage(guarded, Registry.credentials), 'guarded')
  expect(bench.log.join() + server.output).not.toContain('secret')
  expect(await bench.output('guarded', 'grep -rs secret /.berth/work /etc /root; echo searched')).toBe('searched')
})

test('a busybox image, with no libc, bash or accounts, serves commands and a start command', async () => {
  const template = bench.template().fromImage(image('busybox')).runCmd('echo served > index.html')
  await bench.build(template.setStartCmd('httpd -f -p 8000 -h /home/user', waitForPort(8000)), 'small')
  expect(await bench.output('small', 'ls /lib /usr/lib 2>/dev/null; wget -qO- 127.0.0.1:8000; whoami')).toBe(
    'served\nuser',
  )
})

test('users come by number or variable, with a group, and a pattern with one match is copied as a file', async () => {
  bench.write('target/app-1.jar', 'jar')
  const dockerfile = `FROM ${image('busybox')}
ARG OWNER=app
RUN ! grep :1000: /etc/passwd /etc/group
USER $OWNER:$OWNER
COPY --chown=$OWNER:$OWNER target/*.jar /srv/app.jar
USER 4242:0
WORKDIR /work`
  await bench.build(bench.template().fromDockerfile(dockerfile), 'users')
  expect(bench.log).toContain(`CACHED FROM ${image('busybox')}`)
  const facts = 'id -u; id -g; stat -c "%U %F" /srv/app.jar; stat -c %u .'
  expect(await bench.output('users', facts)).toBe('4242\n0\napp regular file\n4242')
})

test('an image is built from an archive that was uploaded', async () => {
  const archive = imageArchive([busybox, layerOf([{ name: 'from', content: 'an archive' }])])
  expect((await bench.upload('saved', archive)).status).toBe(200)
  await bench.build(bench.template().fromImage('archive:saved'), 'saved')
  expect(await bench.output('saved', 'cat /from')).toBe('an archive')
})

test('a layer that fails its digest, or expands past the limit, is refused', async () => {
  const layer = layerOf([{ name: 'file', content: 'honest' }])
  await registry.push('forged', [layer])
  registry.forge(layer, layerOf([{ name: 'file', content: 'forged' }]))
  expect(await failureOf(bench.build(bench.template().fromImage(image('forged')), 'bad'))).toMatch(/digest/i)

  await registry.push('bomb', [layerOf([{ name: 'zeros', content: Buffer.alloc(600 << 20) }])])
  expect(await failureOf(bench.build(bench.template().fromImage(image('bomb')), 'bad'))).toMatch(/no space left/i)
})

test('a layer that reaches out of its root is refused', async () => {
  await registry.push('escaping', [busybox, layerOf([{ name: '../../tools/bin/cp', content: 'escaped' }])])
  expect(await failureOf(bench.build(bench.template().fromImage(image('escaping')), 'bad'))).toMatch(/outside its root/)
})

test('pulls and steps obey the egress policy', async () => {
  const port = await lab.http((_, response) => response.end('reached\n'))
  expect(await failureOf(bench.build(bench.template().fromImage(`http://${HIDDEN}:${port}/busybox`), 'bad'))).toMatch(
    /pull failed/,
  )
  const fetching = (host: string) => bench.template().fromImage(image('busybox')).runCmd(`wget -qO- ${host}:${port}`)
  expect(await failureOf(bench.build(fetching(HIDDEN), 'bad'))).toMatch(/step 1: the command failed/)
  expect(lab.arrivals).toEqual([])
  await bench.build(fetching('a.test'), 'allowed')
  expect(bench.log).toContain('reached')
})

test("only a pull reaches the host, at the operator's port, and its tenant can do nothing in that sandbox", async () => {
  const elsewhere = bench.template().fromImage('localhost:5002/busybox')
  expect(await failureOf(bench.build(elsewhere, 'bad'))).toContain('--local-registry 5002')
  const probe = `for host in localhost ${GATEWAY_ADDRESS}; do wget -qO- $host:5000/v2/ || echo closed; done`
  await bench.build(bench.template().fromImage(image('busybox')).runCmd(`(${probe}) > seen`), 'probing')
  expect(await bench.output('probing', `cat seen; ${probe}`)).toBe('closed\nclosed\nclosed\nclosed')

  registry.signal('SIGSTOP')
  await Template.buildInBackground(bench.template().fromImage(image('stalled')), 'stalled', server.client)
  const { sandboxID } = await until(async () => (await server.api('GET', '/sandboxes')).body[0])
  const statuses = []
  for (const call of ['connect', 'fork'])
    statuses.push((await server.api('POST', `/sandboxes/${sandboxID}/${call}`)).status)
  statuses.push((await server.api('DELETE', `/sandboxes/${sandboxID}`)).status)
  registry.signal('SIGCONT')
  expect(statuses).toEqual([403, 403, 204])
})

test("E2B's command line builds a template, and runs a sandbox of it", async () => {
  const env = { ...parseEnv(readFileSync(join(server.dataDir, 'env'), 'utf8')), HOME: bench.folder, NO_COLOR: '1' }
  const e2b = async (words: string) =>
    (await Bun.$`${process.execPath} ${E2B_CLI} ${words.split(' ')}`.env(env).cwd(bench.folder).text()).trim()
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
