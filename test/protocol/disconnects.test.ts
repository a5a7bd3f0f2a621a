import { afterAll, expect, test } from 'bun:test'
import { randomBytes } from 'node:crypto'
import { once } from 'node:events'
import { readdirSync } from 'node:fs'
import { connect } from 'node:net'
import { gzipSync } from 'node:zlib'
import { MiB } from '../../src/common/limits.ts'
import { agentDescriptors, envelope, RawClient, responseTo, STREAM_TYPE, sh } from '../support/envd.ts'
import { Server } from '../support/server.ts'
import { until } from '../support/until.ts'

const server = await Server.start('--workers', '1')
afterAll(() => server.close())
const sandbox = await server.create({ timeoutMs: 3_600_000 })
const raw = new RawClient(server, sandbox)
await sh(sandbox, 'head -c 32M /dev/urandom >large; printf old >kept')
const atRest = await agentDescriptors(sandbox)

const staged = () => sandbox.files.list('/.berth/uploads')
const untilAgentIsAtRest = () => until(async () => (await agentDescriptors(sandbox)) === atRest, { ms: 20_000 })
const FORM = { 'content-type': 'multipart/form-data; boundary=b' }
const PART = '--b\r\ncontent-disposition: form-data; name="file"; filename="kept"\r\n\r\n'

test.each([
  ['plain', {}, randomBytes(MiB)],
  ['sized', { 'content-length': 2 * MiB }, randomBytes(MiB)],
  ['gzip', { 'content-encoding': 'gzip' }, gzipSync(randomBytes(MiB))],
  ['multipart', FORM, PART + 'x'.repeat(MiB)],
])('an aborted %s upload leaves the old file whole, and nothing staged', async (_, headers, start) => {
  const upload = raw.begin('POST', '/files?path=kept', headers)
  upload.write(start)
  await until(async () => (await staged())[0]?.size)
  expect(await sandbox.files.read('kept')).toBe('old')
  upload.destroy()
  await untilAgentIsAtRest()
  expect([await sandbox.files.read('kept'), await staged()]).toEqual(['old', []])
})

test('a client that leaves a download or a watch frees what the agent held for it', async () => {
  const requests = [
    raw.begin('GET', '/files?path=large').end(),
    raw.begin('GET', '/files?path=large', { 'accept-encoding': 'gzip' }).end(),
    raw.begin('POST', '/filesystem.Filesystem/WatchDir', STREAM_TYPE).end(envelope({ path: '/etc', recursive: true })),
  ]
  await Promise.all(requests.map(responseTo))
  expect(await agentDescriptors(sandbox)).toBe(atRest + requests.length)
  for (const request of requests) request.destroy()
  await untilAgentIsAtRest()
})

test('a client that leaves at any point of any request leaks nothing, in the agent or the edge', async () => {
  const edgeDescriptors = () => readdirSync(`/proc/${server.pidOf('control')}/fd`).length
  const post = (path: string, extra: object, body: Buffer | string) => {
    const headers = { host: 'localhost', 'content-length': body.length, ...extra }
    const lines = Object.entries(headers).map(([name, value]) => `${name}: ${value}\r\n`)
    return Buffer.concat([Buffer.from(`POST ${path} HTTP/1.1\r\n${lines.join('')}\r\n`), Buffer.from(body)])
  }
  const inside = server.headersFor(sandbox)
  const streamed = { ...inside, ...STREAM_TYPE }
  const cat = await raw.start(['sh', '-c', 'exec cat >/dev/null'])
  const input = [{ start: { process: { pid: cat.pid } } }, { data: { input: { stdin: 'AAAA' } } }]
  const requests = [
    post('/files?path=other', inside, 'x'.repeat(100)),
    post('/files?path=other', { ...inside, 'content-encoding': 'gzip' }, gzipSync(randomBytes(100))),
    post('/files?path=other', { ...inside, ...FORM }, `${PART}new\r\n--b--\r\n`),
    post('/filesystem.Filesystem/ListDir', { ...inside, 'content-type': 'application/json' }, '{"path":"/usr/bin"}'),
    post('/filesystem.Filesystem/WatchDir', streamed, envelope({ path: '/tmp' })),
    post('/process.Process/Start', streamed, envelope({ process: { cmd: 'seq', args: ['1000000'] } })),
    post('/process.Process/StreamInput', streamed, Buffer.concat(input.map((message) => envelope(message)))),
    post(`/sandboxes/${sandbox.sandboxId}/timeout`, { 'x-api-key': server.key }, '{"timeout":3600}'),
  ]
  const before = edgeDescriptors()
  for (const request of requests) {
    const bodyStart = request.indexOf('\r\n\r\n') + 4
    for (const cut of [10, bodyStart, bodyStart + 3, request.length - 12, request.length - 1, request.length]) {
      for (const isAbrupt of [true, false]) {
        const socket = connect(Number(new URL(server.url).port), '127.0.0.1')
        await once(socket, 'connect')
        await new Promise((resolve) => socket.write(request.subarray(0, cut), resolve))
        // A round trip lets the edge get as far as it can with what it has.
        if (!isAbrupt) await sandbox.isRunning()
        socket.destroy()
      }
    }
  }
  await sandbox.commands.kill(cat.pid)
  cat.disconnect()
  await untilAgentIsAtRest()
  await until(() => edgeDescriptors() <= before)
  expect(await staged()).toEqual([])
})
