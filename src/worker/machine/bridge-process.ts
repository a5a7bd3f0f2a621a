import { spawn } from 'node:child_process'
import { once } from 'node:events'
import { chmodSync, chownSync, closeSync, mkdirSync, openSync } from 'node:fs'
import { connect } from 'node:net'
import { join } from 'node:path'
import { text } from 'node:stream/consumers'
import { SocketFolder } from '../../channels/socket-folder.ts'
import { SocketLink } from '../../channels/socket-link.ts'
import { type Cgroup, mayStayFrozen } from '../../linux/cgroup.ts'
import { identifyStarted, type ProcessIdentity } from '../../linux/process-identity.ts'
import { peerCredentials } from '../../linux/unix-sockets.ts'
import { BRIDGE_SOCKET, type BridgeConfig } from '../../wire/bridge-calls.ts'
import { RARER_COLLECTIONS } from '../../wire/buffers.ts'
import { BUN_FLAGS } from '../../wire/guest-layout.ts'
import type { SandboxCgroups } from './sandbox-cgroups.ts'
import { type Processes, verifyPath } from './verification.ts'

export interface BridgeProgram {
  bun: string
  script: string
}

/** Starts a bridge in its execution's network namespace, and returns its PID once it listens. */
export async function startBridge(
  program: BridgeProgram,
  jail: string,
  transportFd: number,
  cgroup: Pick<Cgroup, 'freezer' | 'entry'>,
  networkPath: string,
): Promise<number> {
  mkdirSync(jail, { mode: 0o700 })
  const { path, ...freezer } = cgroup.freezer
  const freezerFd = openSync(path, 'w')
  const config: BridgeConfig = { jail, freezer, freezesWhenIdle: mayStayFrozen() }
  const command = [program.bun, ...BUN_FLAGS, program.script, JSON.stringify(config)]
  const [first = '', ...rest] = [
    ...cgroup.entry,
    'nsenter',
    `--net=${networkPath}`,
    'unshare',
    '--ipc',
    '--',
    ...command,
  ]
  const child = spawn(first, rest, {
    stdio: ['ignore', 'pipe', 'pipe', transportFd, freezerFd],
    env: { PATH: process.env.PATH, BUN_RUNTIME_TRANSPILER_CACHE_PATH: '0', ...RARER_COLLECTIONS },
    cwd: '/',
    detached: true,
  })
  closeSync(freezerFd)
  const { stdout, stderr, pid } = child
  if (!stdout || !stderr || !pid) throw (await once(child, 'error'))[0]
  const failed = text(stderr).then((said) => Promise.reject(new Error(`the bridge did not start: ${said.trim()}`)))
  try {
    await Promise.race([once(stdout, 'data'), failed])
  } finally {
    stdout.destroy()
    stderr.destroy()
  }
  // It has made its socket, and needs only to find the worker's.
  chownSync(jail, 0, 0)
  chmodSync(jail, 0o711)
  return pid
}

export const jailIn = (folder: string) => join(folder, 'bridge')

export async function startGuestsBridge(
  program: BridgeProgram,
  folder: string,
  { guest, bridge }: SandboxCgroups,
  transportFd: number,
  networkPath: string,
): Promise<ProcessIdentity> {
  const cgroup = { freezer: guest.freezer, entry: bridge.entry }
  return identifyStarted(await startBridge(program, jailIn(folder), transportFd, cgroup, networkPath), 'bridge')
}

/** Connects to whatever listens in the jail, and returns a link only if that proves to be the bridge. */
export async function connectToBridge(jail: string, processes: Processes) {
  using folder = new SocketFolder(jail)
  const socket = connect(folder.pathOf(BRIDGE_SOCKET))
  try {
    await once(socket, 'connect')
    const peer = peerCredentials(socket)
    verifyPath(peer, processes)
    return { link: new SocketLink(socket), peer }
  } catch (error) {
    socket.destroy()
    throw error
  }
}
