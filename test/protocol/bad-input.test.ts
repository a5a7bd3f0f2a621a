import { afterAll, describe, expect, test } from 'bun:test'
import { once } from 'node:events'
import { connect } from 'node:net'
import { text } from 'node:stream/consumers'
import { gzipSync } from 'node:zlib'
import { limits, MiB } from '../../src/common/limits.ts'
import { answerTo, envelope, failure, RawClient, STREAM_TYPE, sh } from '../support/envd.ts'
import { Server } from '../support/server.ts'
import { until } from '../support/until.ts'

const server = await Server.start('--workers', '1')
afterAll(() => server.close())
const sandbox = await server.create({ timeoutMs: 3_600_000 })
const raw = new RawClient(server, sandbox)

const saying = (code: string | number, words: string) => ({ code, message: expect.stringContaining(words) })
const over = (limit: number) => 'x'.repeat(limit + 1)

describe('a REST request', () => {
  const asApi = { 'e2b-sandbox-id': '', 'x-api-key': server.key }
  const create = (fields: object) => JSON.stringify({ templateID: 'base', ...fields })

  test.each([
    ['broken JSON', '{"templateID":', 400, 'not valid JSON'],
    ['no object', 'null', 400, 'expected object'],
    ['deep nesting', '['.repeat(500_000), 400, 'not valid JSON'],
    ['a field of the wrong type', create({ timeout: 'long' }), 400, 'timeout'],
    ['too long a life', create({ timeout: limits.sandboxLifetime / 1000 + 1 }), 400, 'timeout'],
    ['a NUL in a variable', create({ envVars: { A: '\0' } }), 400, 'NUL'],
    ['too much metadata', create({ metadata: { a: over(limits.sandboxMetadata) } }), 400, '64 KiB'],
    ['too large an environment', create({ envVars: { A: over(limits.sandboxEnvironment) } }), 400, 'envVars'],
    ['a variable that no command could start with', create({ envVars: { A: over(128 * 1024) } }), 400, '128 KiB'],
    ['too large a body', over(limits.restBody), 413, '1024 KiB'],
  ])('with %s is refused', async (_, body, code, words) => {
    expect((await raw.send('POST', '/sandboxes', asApi, body)).body).toMatchObject(saying(code, words))
  })

  test('that never ends is refused at the limit', async () => {
    const request = raw.begin('POST', '/sandboxes', asApi)
    request.write(over(limits.restBody))
    expect((await answerTo(request)).status).toBe(413)
    request.destroy()
  })

  test.each([
    [`/v2/sandboxes?limit=${limits.listPage + 1}`, 400, 'limit'],
    ['/v2/sandboxes?nextToken=junk', 400, 'nextToken'],
    ['/v2/sandboxes?state=asleep', 400, 'state'],
    ['/v2/sandboxes?metadata=a%3D%2525zz', 400, 'metadata'],
    [`/v2/sandboxes?metadata=${Array.from({ length: 2000 }, (_, key) => key).join('%26')}`, 400, 'metadata'],
    ['/sandboxes/%ff%00', 404, 'not found'],
    ['/nothing', 404, 'no route'],
  ])('number %# for a bad URL is refused', async (path, code, words) => {
    expect((await raw.send('GET', path, asApi)).body).toMatchObject(saying(code, words))
  })

  test('for too many forks is refused', async () => {
    const { body } = await server.api('POST', `/sandboxes/${sandbox.sandboxId}/fork`, { count: limits.forks + 1 })
    expect(body).toMatchObject(saying(400, 'count'))
  })
})

test.each([
  ['no HTTP at all', '\x16\x03\x01 hello\r\n\r\n', 400],
  ['a broken header', 'GET /health HTTP/1.1\r\nhost: a\r\nno colon\r\n\r\n', 400],
  ['a broken host', 'GET /health HTTP/1.1\r\nhost: a b/c\r\nconnection: close\r\n\r\n', 400],
  ['too large headers', `GET /health HTTP/1.1\r\nhost: a\r\nx: ${over(limits.headers)}\r\n\r\n`, 431],
])('a connection that sends %s is told so', async (_, bytes, code) => {
  const socket = connect(Number(new URL(server.url).port), '127.0.0.1')
  // On a connection from a client's pool, which has been used before.
  socket.write('GET /health HTTP/1.1\r\nhost: a\r\n\r\n')
  await until(() => `${socket.read()}`.endsWith('}'))
  socket.write(bytes)
  expect(await text(socket)).toMatch(new RegExp(`^HTTP/1.1 ${code} .*\\{"code":${code},"message":`, 's'))
})

describe('a call to a sandbox', () => {
  test.each([
    ['broken JSON', 'filesystem.Filesystem/Stat', '{', 'not valid JSON'],
    ['a NUL in a path', 'filesystem.Filesystem/Stat', { path: 'a\0' }, 'NUL'],
    ['a negative depth', 'filesystem.Filesystem/ListDir', { depth: -1 }, 'depth'],
    ['no process', 'process.Process/CloseStdin', { process: {} }, 'pid or a tag'],
    ['an unknown signal', 'process.Process/SendSignal', { process: { pid: 2 }, signal: 'SIGNAL_X' }, 'signal'],
    ['broken base64', 'process.Process/SendInput', { process: { pid: 2 }, input: { stdin: '!' } }, 'base64'],
    ['too large arguments', 'filesystem.Filesystem/Stat', { path: over(limits.operationArguments) }, '960 KiB'],
    ['a huge path', 'filesystem.Filesystem/Stat', { path: over(limits.operationArguments - 100) }, 'too long'],
  ])('with %s is refused', async (_, method, message, words) => {
    expect((await raw.call(method, message)).body).toEqual(saying('invalid_argument', words))
  })

  test('that is too large is refused before its body is sent', async () => {
    const headers = { 'content-type': 'application/json', 'content-length': limits.rpcMessage + 1 }
    const request = raw.begin('POST', '/process.Process/SendInput', headers)
    request.write('{')
    expect((await answerTo(request)).body).toEqual(saying('invalid_argument', '64 MiB'))
    request.destroy()
  })

  test('in another codec, or to an unknown method, says what is supported', async () => {
    const asProto = await raw.call('process.Process/List', '', { 'content-type': 'application/proto' })
    expect([asProto.status, asProto.body]).toEqual([415, saying('unimplemented', 'application/json')])
    expect((await raw.call('process.Process/Dance', {})).body).toEqual(saying(501, 'Dance'))
  })

  const touch = envelope({ process: { cmd: 'touch', args: ['started'] } })
  test.each([
    ['no message', Buffer.alloc(0), {}, 'one message'],
    ['two messages', Buffer.concat([touch, touch]), {}, 'one message'],
    ['half a message', touch.subarray(0, 20), {}, 'incomplete'],
    ['a length of 4 GiB', Buffer.of(0, 255, 255, 255, 255, 0), {}, `${limits.rpcMessage}`],
    ['a compressed message', envelope('{}', 1), {}, 'compressed'],
    ['broken JSON', envelope('{'), {}, 'not valid JSON'],
    ['a broken timeout', touch, { 'connect-timeout-ms': 'soon' }, 'connect-timeout-ms'],
    ['a broken keepalive', touch, { 'keepalive-ping-interval': '-1' }, 'keepalive-ping-interval'],
  ])('to start a command with %s is refused, and starts nothing', async (_, body, headers, words) => {
    const messages = await Array.fromAsync((await raw.stream('process.Process/Start', body, headers)).messages)
    expect(messages).toMatchObject([{ error: { message: expect.stringContaining(words) } }])
    expect(await sandbox.files.exists('started')).toBe(false)
  })

  test('to run a command that is too long for Linux says so', async () => {
    expect((await failure(sh(sandbox, over(200_000)))).message).toContain('128 KiB')
  })

  test('to stream input that names no process is refused', async () => {
    const { bytes } = await raw.send(
      'POST',
      '/process.Process/StreamInput',
      STREAM_TYPE,
      envelope({ data: { input: {} } }),
    )
    expect(`${bytes}`).toContain('must name the process')
  })
})

describe('an upload', () => {
  const form = { 'content-type': 'multipart/form-data; boundary=b' }
  const zipped = { 'content-encoding': 'gzip' }
  const part = (name = 'kept') =>
    `--b\r\ncontent-disposition: form-data; name="file"; filename="${name}"\r\n\r\nnew\r\n`
  const large = Buffer.alloc(16 * MiB)

  test.each([
    ['no path', '', {}, 'new', 400, 'path'],
    ['a NUL in its path', 'path=kept%00', {}, 'new', 400, 'NUL'],
    ['an unknown encoding', 'path=kept', { 'content-encoding': 'br' }, 'new', 415, 'br'],
    ['no gzip in its gzip', 'path=kept', zipped, large, 400, 'broken'],
    ['half its gzip', 'path=kept', zipped, gzipSync(large).subarray(0, 8000), 400, 'broken'],
    ['no boundary', '', { 'content-type': 'multipart/form-data' }, part(), 400, 'Boundary'],
    ['no closing boundary', '', form, part(), 400, 'broken'],
    ['no parts', '', form, 'new', 400, 'broken'],
    ['no part named file', '', form, `${part().replace('"file"', '"other"')}--b--`, 400, 'named "file"'],
    ['a part with no file name', '', form, `${part('')}--b--`, 400, 'file name'],
    ['two files for one path', 'path=kept', form, `${part()}${part()}--b--`, 400, 'one path'],
    ['too much metadata', 'path=kept', { 'x-metadata-a': over(limits.fileMetadata) }, 'new', 413, '16 KiB'],
    ['too long a metadata key', 'path=kept', { [`x-metadata-${over(255)}`]: '' }, 'new', 400, 'metadata'],
    ['a large body for a folder', 'path=/etc', {}, large, 400, 'directory'],
    ['a large form for an unknown user', 'username=nemo', form, `${part()}${large}\r\n--b--`, 401, 'nemo'],
  ])('with %s is refused, and changes nothing', async (_, query, headers, body, code, words) => {
    await sandbox.files.write('kept', 'old')
    const request = raw.begin('POST', `/files?${query}`, { ...headers, connection: 'keep-alive' }).end(body)
    // Some clients look for the answer only once their whole body has been taken.
    const [answer] = await Promise.all([answerTo(request), once(request, 'finish')])
    expect(answer.body).toEqual(saying(code, words))
    await until(async () => (await sandbox.files.list('/.berth/uploads')).length === 0)
    expect(await sandbox.files.read('kept')).toBe('old')
  })
})
