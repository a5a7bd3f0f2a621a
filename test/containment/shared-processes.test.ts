import { afterAll, expect, test } from 'bun:test'
import { once } from 'node:events'
import { connect } from 'node:net'
import { gzipSync } from 'node:zlib'
import { limits, MiB } from '../../src/common/limits.ts'
import { Server } from '../support/server.ts'
import { until } from '../support/until.ts'

// One sandbox's callers must not be able to end, or fill, what others depend on.

const MEMORY_MIB = 256
const server = await Server.start('--workers', '1', '--memory-mib', `${MEMORY_MIB}`)
const sandbox = await server.create()
const headers = server.headersFor(sandbox)
afterAll(() => server.close())

test('a gzip body that turns out broken after its upload was refused harms nothing', async () => {
  const [control, body] = [server.pidOf('control'), gzipSync(Buffer.alloc(600_000))]
  body[body.length - 6] ^= 0xff
  for (let tries = 0; tries < 200; tries++) {
    const request = { method: 'POST', headers: { ...headers, 'content-encoding': 'gzip' }, body }
    expect((await fetch(`${server.url}/files?path=/tmp`, request)).status).toBe(400)
    // The edge refuses these faster than the agent can discard them, and would end by shedding load.
    await sandbox.files.exists('/tmp')
  }
  expect(server.pidOf('control')).toBe(control)
})

test('large messages past what the edge holds for a sandbox are refused, and the room comes back', async () => {
  const { pid } = await sandbox.commands.run('sleep 600', { background: true, stdin: true, timeoutMs: 0 })
  const body = JSON.stringify({ process: { pid }, input: { stdin: 'A'.repeat(48 * MiB) } })
  const request = { method: 'POST', headers: { ...headers, 'content-type': 'application/json' }, body }
  const send = async () => (await fetch(`${server.url}/process.Process/SendInput`, request)).status
  const sends = [send(), send(), send()]
  expect(await Promise.race(sends)).toBe(429)
  await sandbox.commands.kill(pid)
  await Promise.all(sends)
  for (let again = 0; again < 3; again++) expect(await send()).toBe(404)
})

test("visitors that never read are cut off before they fill the sandbox's memory", async () => {
  const flood = `
import socket, threading
def serve(connection):
    try:
        connection.sendall(b'HTTP/1.1 200 OK\\r\\n\\r\\n')
        while True: connection.sendall(bytes(2**16))
    except OSError: print(end='x', flush=True)
    connection.close()
listener = socket.create_server(('127.0.0.1', 8000))
print(flush=True)
while True: threading.Thread(target=serve, args=[listener.accept()[0]]).start()`
  await sandbox.files.write('flood.py', flood)
  const program = await sandbox.commands.run('python3 flood.py', { background: true, timeoutMs: 0 })
  await until(() => program.stdout)
  const allowed = (MEMORY_MIB * MiB) / limits.memoryPerStalledConnection
  const visitors = []
  while (visitors.length < 3 * allowed) {
    const visitor = connect(Number(new URL(server.url).port), '127.0.0.1').on('error', () => {})
    visitor.write(`GET / HTTP/1.1\r\nHost: ${sandbox.getHost(8000)}\r\n\r\n`)
    await once(visitor, 'readable')
    visitors.push(visitor)
  }
  await until(() => program.stdout.trim().length >= 2 * allowed)
  expect((await sandbox.commands.list()).map(({ pid }) => pid)).toContain(program.pid)
  for (const visitor of visitors) visitor.destroy()
})

test('rules that refer to secrets too often are refused before any is read', async () => {
  const value = ['$', '{e2b.secrets.absent}'].join('').repeat(limits.secretsInRules + 1)
  const network = { rules: { 'a.test': [{ transform: { headers: { key: value } } }] } }
  expect((await server.api('POST', '/sandboxes', { templateID: 'base', network })).status).toBe(413)
})
