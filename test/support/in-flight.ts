import { expect } from 'bun:test'
import { createHash, randomBytes } from 'node:crypto'
import type { Sandbox } from 'e2b'
import { KiB, MiB } from '../../src/common/limits.ts'
import { PortApp } from './port-app.ts'
import type { Server } from './server.ts'
import { SLOWNESS, until } from './until.ts'

/** A stream that stays open while something is done to its sandbox. */
interface Flight {
  /** Passes a little more through it. */
  step(): Promise<unknown>
  /** Ends it, and fails if a byte was lost or repeated. */
  land(): Promise<void>
}

const forever = { timeoutMs: 0, requestTimeoutMs: 0 }
const numbersTo = (last: number) => Array.from({ length: last }, (_, index) => index + 1)

const ECHO_AND_COUNT = `
import itertools, os, select
for count in itertools.count(1):
    os.write(2, b"%d\\n" % count)
    if select.select([0], [], [], 0.02)[0] and not os.write(1, os.read(0, 4096)):
        os._exit(7)
`

/** It echoes its input on stdout, and counts on stderr unasked. */
export async function command(sandbox: Sandbox): Promise<Flight> {
  const options = { ...forever, background: true, stdin: true, envs: { SCRIPT: ECHO_AND_COUNT } } as const
  const handle = await sandbox.commands.run('exec python3 -Sc "$SCRIPT"', options)
  let sent = ''
  return {
    step() {
      const text = randomBytes(3 * KiB).toString('base64')
      sent += text
      return handle.sendStdin(text)
    },
    async land() {
      await handle.closeStdin()
      await expect(handle.wait()).rejects.toMatchObject({ exitCode: 7 })
      expect(handle.stdout).toBe(sent)
      const counts = handle.stderr.trim().split('\n').map(Number)
      expect(counts).toEqual(numbersTo(counts.length))
    },
  }
}

/** A shell that counts in a variable. */
export async function terminal(sandbox: Sandbox): Promise<Flight> {
  let screen = ''
  let typed = 0
  const onData = (bytes: Uint8Array) => {
    screen += Buffer.from(bytes)
  }
  const handle = await sandbox.pty.create({ ...forever, cols: 80, rows: 24, onData })
  const type = (line: string) => sandbox.pty.sendInput(handle.pid, Buffer.from(`${line}\n`))
  return {
    async step() {
      typed++
      await type('echo "<$((++n))>"')
      await until(() => screen.includes(`<${typed}>`))
    },
    async land() {
      await type('exit 0')
      await handle.wait()
      expect([...screen.matchAll(/<(\d+)>/g)].map(([, count]) => Number(count))).toEqual(numbersTo(typed))
    },
  }
}

let echoPort = 9000

/** Raw TCP to a server that echoes one connection. */
export async function portConnection(server: Server, sandbox: Sandbox): Promise<Flight> {
  const port = ++echoPort
  const echo = `
import socket
listener = socket.create_server(('127.0.0.1', ${port})); print(flush=True)
connection = listener.accept()[0]
while data := connection.recv(4096): connection.sendall(data)`
  const handle = await sandbox.commands.run('exec python3 -Sc "$SCRIPT"', {
    ...forever,
    background: true,
    envs: { SCRIPT: echo },
  })
  await until(() => handle.stdout)
  const connection = await new PortApp(server, sandbox).tunnel(port)
  let sent = ''
  return {
    async step() {
      const text = randomBytes(300).toString('hex')
      sent += text
      connection.socket.write(text)
      await until(() => connection.text.length >= sent.length)
    },
    async land() {
      connection.socket.end()
      expect([await connection.ended(), connection.text]).toEqual(['end', sent])
    },
  }
}

export async function watch(sandbox: Sandbox): Promise<Flight> {
  const folder = `/tmp/watched-${randomBytes(4).toString('hex')}`
  await sandbox.files.makeDir(folder)
  const seen: string[] = []
  let made = 0
  const handle = await sandbox.files.watchDir(
    folder,
    ({ type, name }) => void (type === 'create' && seen.push(name)),
    forever,
  )
  return {
    // A repeat would find the folder there, and answer false.
    step: async () => expect(await sandbox.files.makeDir(`${folder}/${++made}`)).toBe(true),
    async land() {
      await until(() => seen.length >= made)
      await handle.stop()
      expect(seen.map(Number)).toEqual(numbersTo(made))
    },
  }
}

export async function upload(sandbox: Sandbox): Promise<Flight> {
  const { readable, writable } = new TransformStream<Uint8Array, Uint8Array>()
  const [writer, hash] = [writable.getWriter(), createHash('sha256')]
  const written = sandbox.files.write('uploaded', readable, { ...forever, useOctetStream: true })
  const step = () => {
    const bytes = randomBytes(32 * KiB)
    hash.update(bytes)
    return Promise.race([writer.write(bytes), written])
  }
  await step()
  await until(async () => (await agentFiles(sandbox)).includes('/.berth/'))
  return {
    step,
    async land() {
      await Promise.all([writer.close(), written])
      expect(await digestOf(sandbox, 'uploaded')).toBe(hash.digest('hex'))
    },
  }
}

/** More than every buffer on the way can hold, so the agent is still reading when the download is told to land. */
const DOWNLOAD_BYTES = 24 * MiB

export async function download(sandbox: Sandbox): Promise<Flight> {
  // Numbered lines, so that a repeat shows, and long ones, so that snapshots stay small.
  await sandbox.commands.run(`seq -f %01023g ${DOWNLOAD_BYTES / KiB} >downloaded`)
  const body = await sandbox.files.read('downloaded', { ...forever, format: 'stream', streamIdleTimeoutMs: 0 })
  const [reader, hash] = [body.getReader(), createHash('sha256')]
  let [allowed, received] = [0, 0]
  const readUpTo = async (bytes: number) => {
    while (received < bytes) {
      const { value } = await reader.read()
      if (!value) return
      hash.update(value)
      received += value.length
    }
  }
  return {
    step() {
      allowed = Math.min(allowed + 64 * KiB, DOWNLOAD_BYTES / 4)
      return readUpTo(allowed)
    },
    async land() {
      expect(await agentFiles(sandbox)).toContain('/downloaded')
      await readUpTo(Infinity)
      expect(hash.digest('hex')).toBe(await digestOf(sandbox, 'downloaded'))
    },
  }
}

/** The files that the agent has open. Some close while they are listed, which `ls` takes for a failure. */
export const agentFiles = async (sandbox: Sandbox) =>
  (await sandbox.commands.run('ls -l /proc/1/fd || true', { user: 'root' })).stdout
const digestOf = async (sandbox: Sandbox, path: string) =>
  (await sandbox.commands.run(`sha256sum ${path}`)).stdout.slice(0, 64)

/** Opens those streams, keeps bytes passing through them all for as long as `disturb` takes, and checks every byte. */
export async function withStreamsInFlight(
  sandbox: Sandbox,
  disturb: () => Promise<unknown>,
  kinds = [command, terminal, watch, upload, download],
): Promise<void> {
  const flights = await Promise.all(kinds.map((open) => open(sandbox)))
  await Promise.all(flights.map((flight) => flight.step()))
  let isOver = false
  const keepStepping = async (flight: Flight) => {
    while (!isOver) await Promise.all([flight.step(), Bun.sleep(50 * SLOWNESS)])
    await flight.step()
  }
  await Promise.all([disturb().finally(() => (isOver = true)), ...flights.map(keepStepping)])
  await Promise.all(flights.map((flight) => flight.land()))
}
