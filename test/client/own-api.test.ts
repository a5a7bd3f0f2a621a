import { afterAll, describe, expect, test } from 'bun:test'
import { once } from 'node:events'
import { Validator } from '@seriousme/openapi-schema-validator'
import { z } from 'zod'
import { BerthClient } from '../../src/client/client.ts'
import { type ProcessRequest, RemoteProcess } from '../../src/client/process.ts'
import { SandboxClient } from '../../src/client/sandbox.ts'
import { limits, MiB } from '../../src/common/limits.ts'
import { routeList } from '../../src/edge/berth/routes.ts'
import { sh, sha256 } from '../support/envd.ts'
import { seededBytes } from '../support/seeded.ts'
import { Server } from '../support/server.ts'
import { newKey } from '../support/tenants.ts'
import { until } from '../support/until.ts'

const server = await Server.start()
afterAll(() => server.close())
const client = new BerthClient(server.url, server.key)
const sandbox = await server.create()
const id = sandbox.sandboxId

function start(script: string, options: Partial<ProcessRequest> = {}, by = client, target = id) {
  const printed = { stdout: [] as Uint8Array[], stderr: [] as Uint8Array[] }
  const request = { type: 'start', command: ['sh', '-c', script], ...options } as ProcessRequest
  const process = new RemoteProcess(by, target, request, (bytes, stream) => printed[stream].push(bytes))
  return { process, stdout: () => Buffer.concat(printed.stdout), stderr: () => Buffer.concat(printed.stderr) }
}

async function bareSocket() {
  const socket = new WebSocket(`${server.url.replace('http', 'ws')}/berth/v1/sandboxes/${id}/process`)
  const [texts, sizes] = [[] as string[], [] as number[]]
  socket.onmessage = ({ data }) => (typeof data === 'string' ? texts.push(data) : sizes.push(data.length - 1))
  await once(socket, 'open')
  return { socket, texts, sizes }
}

describe('a process over a WebSocket', () => {
  test('passes bytes both ways through a move, and gives its exit code', async () => {
    const input = seededBytes('socket', 6 * MiB)
    const { process, stdout, stderr } = start('cat; printf "\\377" >&2; exit 7')
    await process.write(input.subarray(0, 3 * MiB))
    await Promise.all([server.move(sandbox), process.write(input.subarray(3 * MiB))])
    process.end()
    expect(await process.exited).toEqual({ code: 7 })
    expect([sha256(stdout()), [...stderr()]]).toEqual([sha256(input), [255]])
  })

  test('takes a signal while its input is stuck, and drops input that it never reads', async () => {
    const stuck = start('exec sleep 600')
    const written = stuck.process.write(Buffer.alloc(8 * MiB))
    stuck.process.signal(15)
    expect(await stuck.process.exited).toMatchObject({ signal: 15 })
    await written
    const deaf = start('exec <&-; until [ -e sent ]; do sleep 0.02; done; echo heard')
    await deaf.process.write(Buffer.alloc(8 * MiB))
    await sandbox.files.write('sent', '')
    expect([await deaf.process.exited, `${deaf.stdout()}`]).toEqual([{ code: 0 }, 'heard\n'])
  })

  test('is a terminal of the size asked for, which a second client can attach to', async () => {
    const { process, stdout } = start('stty size; read line; stty size', { terminal: { cols: 91, rows: 17 } })
    await until(() => `${stdout()}`.includes('17 91'))
    let seen = ''
    const attach = { type: 'attach', pid: await process.started, terminal: true } as const
    const second = new RemoteProcess(client, id, attach, (bytes) => (seen += Buffer.from(bytes)))
    second.resize(50, 10)
    await until(async () => (await sh(sandbox, `stty size < /proc/${attach.pid}/fd/0`)) === '10 50')
    await second.write(Buffer.from('\r'))
    await second.exited
    expect(seen).toMatch(/17 91.*10 50/s)
  })

  test('is hung up on when its client leaves', async () => {
    const { process } = start('exec sleep 600')
    const pid = await process.started
    process.close()
    await expect(process.exited).rejects.toMatchObject({ code: 'no_answer' })
    await until(async () => !(await sandbox.commands.list()).some((running) => running.pid === pid))
  })

  test('starts only for a key that owns the sandbox, and says what is wrong', async () => {
    const keys = [await newKey(server, 'stranger'), await newKey(server, 'default', { scopes: ['read'] })]
    const outcomes = ['', ...keys.map(({ key }) => key)].map((key) =>
      start('touch intruded', {}, new BerthClient(server.url, key)).process.exited.catch(({ code }) => code),
    )
    expect(await Promise.all(outcomes)).toEqual(['unauthenticated', 'not_found', 'permission_denied'])
    expect(await sandbox.files.exists('intruded')).toBe(false)
    await expect(start('', { command: ['absent'] }).process.exited).rejects.toThrow('absent')
  })

  test('sends a window of output to a client that acknowledges none, and refuses input beyond one', async () => {
    const { socket, texts, sizes } = await bareSocket()
    socket.send(JSON.stringify({ type: 'start', key: server.key, command: ['yes'] }))
    const total = () => sizes.reduce((sum, size) => sum + size, 0)
    await until(() => total() >= limits.streamWindow)
    for (let sent = 0; sent < 8; sent++) socket.send(Buffer.alloc(MiB))
    await until(() => socket.readyState === WebSocket.CLOSED)
    expect(texts.join()).toContain('beyond its window')
    expect(total()).toBeLessThan(limits.streamWindow + limits.recordPayload)
  })

  test('counts small inputs against the window, which the client keeps to', async () => {
    const { process, stdout } = start('wc -c')
    for (let sent = 0; sent < 2000; sent++) void process.write(Uint8Array.of(1))
    process.end()
    expect([await process.exited, `${stdout()}`]).toEqual([{ code: 0 }, '2000\n'])

    const { socket, texts } = await bareSocket()
    socket.send(JSON.stringify({ type: 'start', key: server.key, command: ['sleep', '600'] }))
    await until(() => texts.length > 0)
    await until(() => {
      for (let sent = 0; sent < 2000; sent++) socket.send(Uint8Array.of(1))
      return texts.join().includes('beyond its window')
    })
  })

  test('answers a first message that is wrong, whatever follows it', async () => {
    const { socket, texts } = await bareSocket()
    for (const message of ['{', 'more', 'more']) socket.send(message)
    await until(() => socket.readyState === WebSocket.CLOSED)
    expect(texts.join()).toContain('the first message')
  })
})

test("the client reads, writes and lists a sandbox's files, and names what is missing", async () => {
  const [files, bytes] = [await SandboxClient.open(client, id), seededBytes('file', 1000)]
  expect(await files.write('a b/c&d', bytes)).toBe('/home/user/a b/c&d')
  expect(await (await files.read('a b/c&d')).bytes()).toEqual(new Uint8Array(bytes))
  expect(await files.list('a b')).toMatchObject([{ name: 'c&d', size: '1000' }])
  await expect(files.stat('absent')).rejects.toMatchObject({ code: 'not_found' })
  expect(files.portUrl(80)).toBe(`http://${sandbox.getHost(80)}`)
})

test("the client does not expand what a sandbox's port has compressed", async () => {
  const packed = Bun.gzipSync(Buffer.alloc(MiB))
  const head = `HTTP/1.1 200 OK\r\ncontent-encoding: gzip\r\ncontent-length: ${packed.length}\r\n\r\n`
  await sandbox.files.write('answer', new Blob([head, packed]))
  const serve = `import socket
listener = socket.create_server(("127.0.0.1", 7000))
print("listening", flush=True)
peer, _ = listener.accept()
peer.recv(65536)
peer.sendall(open("answer", "rb").read())`
  const { stdout } = start('', { command: ['python3', '-c', serve] })
  await until(() => stdout().length)
  const response = await (await SandboxClient.open(client, id)).send(7000, '/')
  expect((await response.bytes()).length).toBe(packed.length)
})

test('the client keeps a value inside its place in the path', async () => {
  for (const id of ['../workers', '..', ''])
    await expect(client.call('GET /sandboxes/{id}', { id })).rejects.toThrow(/not found|no valid id/)
})

test('the OpenAPI document is valid, and every route answers as it says', async () => {
  const document = await client.call('GET /openapi.json')
  expect(await new Validator().validate(structuredClone(document))).toEqual({ valid: true })
  const text = JSON.stringify(document).replaceAll('#/components/schemas/', '#/$defs/')
  const { paths, components } = JSON.parse(text)
  const called = new Set(['POST /sandboxes/{id}/recover', 'PUT /uploads/{hash}'])
  const call = async (name, options = {}) => {
    const { path, method } = routeList.find((route) => route.name === name)
    const [{ content }] = Object.values(paths[path][method.toLowerCase()].responses)
    const schema = content?.['application/json']?.schema
    const answer = await client.call(name, options)
    if (schema) z.fromJSONSchema({ ...schema, $defs: components.schemas }).parse(answer)
    else expect(typeof answer).toBe(content ? 'string' : 'undefined')
    called.add(name)
    return answer
  }

  const other = await server.create()
  await other.pause()
  const first = await call('GET /sandboxes', { query: { limit: 1 } })
  const second = await call('GET /sandboxes', { query: { limit: 1, nextToken: first.nextToken } })
  expect([first.sandboxes, second]).toMatchObject([[{ state: 'paused' }], { sandboxes: [{ id, state: 'running' }] }])
  expect(second.nextToken).toBeUndefined()
  const key = await call('POST /keys', { body: { tenant: 'acme' } })
  await call('PUT /archives/{name}', { name: 'image', body: new Blob(['bytes']) })
  const ids = { sandboxes: id, workers: 'w1', tenants: 'acme', keys: key.id }
  for (const { name, upgrade } of routeList)
    if (!upgrade && !called.has(name)) await call(name, { id: ids[name.split('/')[1]] })
})
