import { afterAll, expect, test } from 'bun:test'
import { Server } from '../support/server.ts'
import { until } from '../support/until.ts'

const server = await Server.start()
afterAll(() => server.close())

const CLIENTS = 6

/** Clients that wait for room in a full backlog, until a line of input has the server accept them all. */
const crowded = (fillFirst: boolean) => `
import select, socket, sys, time
listener = socket.create_server(('127.0.0.1', 8000), backlog=1)
clients = [socket.socket() for _ in range(${CLIENTS})]
for client in clients:
    client.setblocking(False)
    client.connect_ex(('127.0.0.1', 8000))
    if ${Number(fillFirst)} and select.select([], [client], [], 0.2)[1]: time.sleep(0.2)
print(sum(line.split()[3] == '02' for line in open('/proc/net/tcp')), flush=True)
print(sys.stdin.readline(), end='', flush=True)
listener.listen(${CLIENTS})
for _ in clients: listener.accept()[0].send(b'.')
for client in clients:
    select.select([client], [], [])
    print(end=client.recv(1).decode())`

async function start(fillFirst: boolean) {
  const sandbox = await server.create()
  await sandbox.files.write('crowded.py', crowded(fillFirst))
  const program = await sandbox.commands.run('python3 crowded.py', { background: true, stdin: true, timeoutMs: 0 })
  return { sandbox, program, connecting: Number(await until(() => program.stdout)) }
}

test('clients that are still connecting survive moves, and then connect', async () => {
  const { sandbox, program, connecting } = await start(true)
  expect(connecting).toBeGreaterThan(0)
  for (let moves = 0; moves < 3; moves++) await server.move(sandbox)
  await program.sendStdin('\n')
  expect((await program.wait()).stdout).toEndWith(`\n${'.'.repeat(CLIENTS)}`)
  await sandbox.kill()
})

// Clients that rush a backlog get SYN cookies. With or without a move, TCP may then forget one that sends nothing.
test('with connections half made at the server too, a move either works or leaves the sandbox running', async () => {
  const { sandbox, program } = await start(false)
  const moved = await server.api('POST', `/berth/v1/sandboxes/${sandbox.sandboxId}/move`)
  expect(moved.status === 200 ? 'moved' : moved.body.message).toMatch(/^moved$|half made/)
  expect((await server.execution(sandbox)).state).toBe('running')
  await program.sendStdin('still here\n')
  await until(() => program.stdout.includes('still here'))
})
