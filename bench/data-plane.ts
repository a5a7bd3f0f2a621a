import assert from 'node:assert/strict'
import { randomBytes } from 'node:crypto'
import { mkdtempDisposable, writeFile } from 'node:fs/promises'
import { tmpdir } from 'node:os'
import { join } from 'node:path'
import { KiB, MiB } from '../src/common/limits.ts'
import { type Endpoint, startRequest } from './endpoint.ts'
import { curl, wrk } from './load.ts'
import { elapsed, inTurns, LARGE_MIB, median, type Row, repeat } from './report.ts'

// Each endpoint gets the same requests from the same clients, in turns. Each measure checks its result, so that a
// failure cannot pass for speed.

const CONNECTIONS = 32
const COMMANDS = 40
const KEYSTROKES = 300
const PORT = 8000

/** Does as little as a server can, so that what is timed is the way to it. The path is the size of the answer. */
const SERVER = `
import select, socket
listener = socket.create_server(('0.0.0.0', ${PORT}), backlog=128)
ready, peers, block = select.epoll(), {}, memoryview(bytes(2**20))
ready.register(listener, select.EPOLLIN)
print('listening', flush=True)
while True:
    for fd, _ in ready.poll():
        if fd == listener.fileno():
            peer = listener.accept()[0]
            peers[peer.fileno()] = peer
            ready.register(peer, select.EPOLLIN)
            continue
        try:
            size = int(peers[fd].recv(65536).split()[1][1:])
            peers[fd].sendall(b'HTTP/1.1 200 OK\\r\\ncontent-length: %d\\r\\n\\r\\n' % size + block[:size % len(block)])
            for _ in range(size // len(block)): peers[fd].sendall(block)
        except (OSError, IndexError): peers.pop(fd).close()`

/** The median time of the same login shell, started by a small program that is already in the guest. */
const DIRECT = `python3 -S -c "
import os, time
times = []
for _ in range(${COMMANDS}):
    start = time.perf_counter()
    out, into = os.pipe()
    pid = os.posix_spawn('/bin/bash', ['bash', '-l', '-c', 'echo hello'], os.environ, file_actions=[(os.POSIX_SPAWN_DUP2, into, 1)])
    os.close(into), os.read(out, 100), os.waitpid(pid, 0), os.close(out)
    times.append(time.perf_counter() - start)
print(sorted(times)[${COMMANDS / 2}] * 1000)"`

/** The endpoints may include the bare socket, which serves only these. */
export async function* fileRows(endpoints: Endpoint[]): AsyncGenerator<Row> {
  for (const endpoint of endpoints) await endpoint.write('small', 'x'.repeat(KiB))
  const read = (connections: number) => (endpoint: Endpoint) =>
    wrk(endpoint.fileUrl('small'), endpoint.headers(), connections, KiB)
  yield* inTurns(endpoints, read(CONNECTIONS), { rate: [`read 1 KiB, ${CONNECTIONS} connections`, '/s'] })
  yield* inTurns(endpoints, read(1), {
    median: ['read 1 KiB, one connection: median', 'ms'],
    p99: ['the same: 99th percentile', 'ms'],
  })

  await using folder = await mkdtempDisposable(join(tmpdir(), 'berth-bench-'))
  const large = join(folder.path, 'large')
  await writeFile(large, randomBytes(LARGE_MIB * MiB))
  const transfer = async (endpoint: Endpoint) => {
    const [url, headers] = [endpoint.fileUrl('large'), endpoint.headers()]
    const up = await curl(url, { ...headers, 'content-type': 'application/octet-stream' }, '-XPOST', '-T', large)
    const down = await curl(url, headers)
    assert.equal(down.received, LARGE_MIB * MiB)
    const form = await curl(url, headers, '-F', `file=@${large}`)
    return { up: LARGE_MIB / up.seconds, form: LARGE_MIB / form.seconds, down: LARGE_MIB / down.seconds }
  }
  yield* inTurns(endpoints, transfer, {
    up: [`${LARGE_MIB} MiB up`, 'MiB/s'],
    form: ['the same, as a multipart form', 'MiB/s'],
    down: [`${LARGE_MIB} MiB down`, 'MiB/s'],
  })
}

export async function* processRows(endpoints: Endpoint[]): AsyncGenerator<Row> {
  const command = async (endpoint: Endpoint) => {
    const echo = async () => assert.equal(await endpoint.run('echo hello'), 'hello\n')
    const whole = median(await repeat(COMMANDS, () => endpoint.patiently(() => elapsed(echo))))
    const direct = Number(await endpoint.patiently(() => endpoint.run(DIRECT)))
    return { whole, direct, overhead: whole - direct }
  }
  yield* inTurns(endpoints, command, {
    whole: ['a short command, start to exit', 'ms'],
    direct: ['the same shell, run directly in the guest', 'ms'],
    overhead: ['the difference', 'ms'],
  })

  await using folder = await mkdtempDisposable(join(tmpdir(), 'berth-bench-'))
  const request = join(folder.path, 'request')
  await writeFile(request, startRequest('cat printed'))
  for (const endpoint of endpoints)
    await endpoint.patiently(() => endpoint.run(`head -c ${LARGE_MIB}M /dev/urandom >printed`))
  const print = async (endpoint: Endpoint) => {
    const headers = { ...endpoint.headers(), 'content-type': 'application/connect+json' }
    const url = `${endpoint.url}/process.Process/Start`
    const { seconds, received } = await curl(url, headers, '--data-binary', `@${request}`)
    assert.ok(received > (LARGE_MIB * MiB * 4) / 3)
    return { rate: LARGE_MIB / seconds }
  }
  yield* inTurns(endpoints, (endpoint) => endpoint.patiently(() => print(endpoint)), {
    rate: [`a command printing ${LARGE_MIB} MiB`, 'MiB/s'],
  })
  yield* inTurns(endpoints, (endpoint) => endpoint.patiently(() => keystrokes(endpoint)), {
    echo: ["a keystroke's echo", 'ms'],
  })
}

async function keystrokes(endpoint: Endpoint) {
  const events = endpoint.start('stty -icanon; echo ready; exec cat >/dev/null', {
    pty: { size: { cols: 80, rows: 24 } },
  })
  const process = { pid: (await events.next()).value.start.pid }
  const shown = async (text: string) => {
    for (let seen = ''; !seen.includes(text); ) seen += atob((await events.next()).value.data?.pty ?? '')
  }
  await shown('ready')
  const press = async () => {
    const sent = endpoint.call('SendInput', { process, input: { pty: btoa('x') } })
    return elapsed(() => shown('x')).finally(() => sent)
  }
  const echo = median(await repeat(KEYSTROKES, press))
  await endpoint.call('SendSignal', { process, signal: 'SIGNAL_SIGKILL' })
  await events.return()
  return { echo }
}

export async function* portRows(endpoints: Endpoint[]): AsyncGenerator<Row> {
  const stops = []
  for (const endpoint of endpoints) {
    await endpoint.write('server.py', SERVER)
    const events = endpoint.start('exec python3 server.py')
    const process = { pid: (await events.next()).value.start.pid }
    await events.next()
    stops.push(() => endpoint.call('SendSignal', { process, signal: 'SIGNAL_SIGKILL' }).then(() => events.return()))
  }
  const visit = async (endpoint: Endpoint) => {
    const get = (connections: number) => wrk(`${endpoint.url}/${KiB}`, endpoint.headers(PORT), connections, KiB)
    const [{ rate }, { median }] = [await get(CONNECTIONS), await get(1)]
    const { seconds, received } = await curl(`${endpoint.url}/${LARGE_MIB * MiB}`, endpoint.headers(PORT))
    assert.equal(received, LARGE_MIB * MiB)
    return { rate, median, bulk: LARGE_MIB / seconds }
  }
  try {
    yield* inTurns(endpoints, visit, {
      rate: [`1 KiB from a service port, ${CONNECTIONS} connections`, '/s'],
      median: ['the same, one connection', 'ms'],
      bulk: [`${LARGE_MIB} MiB from a service port`, 'MiB/s'],
    })
  } finally {
    for (const stop of stops) await stop()
  }
}
