import { afterAll, expect, test } from 'bun:test'
import { Server } from '../support/server.ts'
import { until } from '../support/until.ts'

const server = await Server.start()
afterAll(() => server.close())

/** Eight sockets go quiet together, and every second one is then no longer watched. After a line of input all stir. */
const PROGRAM = `
import select, socket, sys
poller = select.epoll()
pairs = [socket.socketpair() for _ in range(8)]
for near, far in pairs:
    poller.register(near, select.EPOLLIN)
    far.send(b'.')
    near.recv(1)
assert poller.poll(0) == []
for near, far in pairs[1::2]:
    poller.unregister(near)
    far.send(b'.')
print('waiting', flush=True)
sys.stdin.readline()
for near, far in pairs[::2]: far.send(b'.')
numbers = {near.fileno(): number for number, (near, far) in enumerate(pairs)}
print(sorted(numbers[fd] for fd, _ in poller.poll(0)))`

test('after moves, epoll reports all that a program watches, and nothing that it has stopped watching', async () => {
  const sandbox = await server.create()
  await sandbox.files.write('watch.py', PROGRAM)
  const program = await sandbox.commands.run('python3 watch.py', { background: true, stdin: true, timeoutMs: 0 })
  await until(() => program.stdout)
  for (let moves = 0; moves < 2; moves++) await server.move(sandbox)
  await program.sendStdin('\n')
  expect((await program.wait()).stdout).toBe('waiting\n[0, 2, 4, 6]\n')
})
