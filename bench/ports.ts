import assert from 'node:assert/strict'
import { KiB, MiB } from '../src/common/limits.ts'
import { until } from '../test/support/until.ts'
import { CONNECTIONS, LARGE_MIB, type Row, requestRate, timed, transferRate } from './report.ts'
import { create, type Target } from './target.ts'

const PORT = 8000

/** Does as little as a server can, so that what is timed is the way to it. The path is the size of the answer. */
const SERVER = `
import socket, threading
def serve(connection):
    block = memoryview(bytes(2**20))
    while request := connection.recv(65536):
        size = int(request.split()[1][1:])
        connection.sendall(b'HTTP/1.1 200 OK\\r\\ncontent-length: %d\\r\\n\\r\\n' % size + block[:size % len(block)])
        for _ in range(size // len(block)): connection.sendall(block)
listener = socket.create_server(('0.0.0.0', ${PORT}), backlog=128)
print('listening', flush=True)
while True: threading.Thread(target=serve, args=[listener.accept()[0]]).start()`

export async function* ports(target: Target): AsyncGenerator<Row> {
  const sandbox = await create(target)
  try {
    await sandbox.files.write('server.py', SERVER)
    const server = await sandbox.commands.run('python3 server.py', { background: true, timeoutMs: 0 })
    await until(() => server.stdout)
    const headers = {
      'e2b-sandbox-id': sandbox.sandboxId,
      'e2b-sandbox-port': `${PORT}`,
      'e2b-traffic-access-token': sandbox.trafficAccessToken ?? '',
    }
    const get = async (size: number) => {
      let received = 0
      for await (const chunk of (await fetch(`${target.sandboxUrl}/${size}`, { headers })).body)
        received += chunk.length
      assert.equal(received, size)
    }
    yield await timed('1 KiB from a service port', 1000, () => get(KiB))
    yield await requestRate(`the same, ${CONNECTIONS} connections`, () => get(KiB))
    yield await transferRate(`${LARGE_MIB} MiB from a service port`, () => get(LARGE_MIB * MiB))
    await server.disconnect()
  } finally {
    await sandbox.kill()
  }
}
