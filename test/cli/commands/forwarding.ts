import { expect, test } from 'bun:test'
import { randomBytes } from 'node:crypto'
import { connect } from 'node:net'
import { buffer } from 'node:stream/consumers'
import { until } from '../../support/until.ts'
import { expectRefusal, id, output, sandbox, start } from './fixture.ts'

/** It speaks first, and answers only once the client has finished. */
const SERVER = `import socket
listener = socket.create_server(("127.0.0.1", 7000))
print("listening", flush=True)
peer, _ = listener.accept()
peer.sendall(b"hello")
peer.sendall(peer.makefile("rb").read())`

export function forwarding() {
  test('carries bytes and a half-close from loopback, and outlives a connection that fails', async () => {
    await sandbox.files.write('server.py', SERVER)
    const listening = await sandbox.commands.run('python3 server.py', { background: true })
    await using run = start(['port-forward', '--json', id, '0:7000', '0:7001'])
    await run.prints('7001')
    const [open, closed] = JSON.parse(run.output)
    expect(await output(`ss -Hltn sport = ${open.local} | awk '{ print $4 }'`)).toBe(`127.0.0.1:${open.local}\n`)
    await expectRefusal(`berth port-forward $id ${open.local}:80`, 1, /local port \d+ is in use\n.*0:80/)

    connect(closed.local, '127.0.0.1').on('error', () => {})
    await run.prints('a connection to port 7001 failed')
    await until(() => listening.stdout)
    const sent = randomBytes(3_000_000)
    const received = await buffer(connect({ port: open.local, host: '127.0.0.1', allowHalfOpen: true }).end(sent))
    expect(received.equals(Buffer.concat([Buffer.from('hello'), sent]))).toBe(true)

    process.kill(run.pid, 'SIGINT')
    expect(await run.exit).toBe(0)
  })
}
