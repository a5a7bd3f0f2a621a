import { afterAll, beforeAll, describe, expect, test } from 'bun:test'
import { chmodSync, closeSync, openSync, readdirSync, readFileSync, readlinkSync, readSync } from 'node:fs'
import { join } from 'node:path'
import { CONTROL_UID } from '../../src/channels/cluster-network.ts'
import { SocketFolder } from '../../src/channels/socket-folder.ts'
import { bundle } from '../../src/cli/setup/programs.ts'
import { KiB } from '../../src/common/limits.ts'
import { asUser } from '../../src/linux/spawn.ts'
import { BRIDGE_SOCKET, BRIDGE_UID_BASE } from '../../src/wire/bridge-calls.ts'
import { GUEST_ADDRESS, UPLINK_SOCKET } from '../../src/wire/egress.ts'
import { jailIn } from '../../src/worker/machine/bridge-process.ts'
import { type GuestNote, Server } from '../support/server.ts'
import { keysOf } from '../support/stored.ts'

let server: Server
let guests: [GuestNote, GuestNote]

beforeAll(async () => {
  server = await Server.start('--workers', '1')
  for (const sandbox of await Promise.all([server.create(), server.create()])) await sandbox.files.write('own', 'data')
  guests = server.guests() as typeof guests
})
afterAll(() => server.close())

const bridgeOf = ({ guest }: GuestNote) => guest.processes.bridge.pid

/** The distinct credentials among a process's threads. */
function credentialsOf(pid: number): string[] {
  const threads = readdirSync(`/proc/${pid}/task`).flatMap((thread) => {
    try {
      return readFileSync(`/proc/${pid}/task/${thread}/status`, 'utf8')
    } catch {
      return []
    }
  })
  expect(threads.length).toBeGreaterThan(1)
  const summarize = (status: string) => status.match(/^(Uid|Gid|Groups|CapPrm|CapEff):.*/gm)?.join(' ') ?? ''
  return [...new Set(threads.map((status) => summarize(status).replace(/\s+/g, ' ')))]
}

const unprivileged = (uid: number, ids = Array(4).fill(uid).join(' ')) => [
  `Uid: ${ids} Gid: ${ids} Groups: CapPrm: ${'0'.repeat(16)} CapEff: ${'0'.repeat(16)}`,
]

test('the control process has its own uid, and no privilege, in every thread', () => {
  expect(credentialsOf(server.pidOf('control'))).toEqual(unprivileged(CONTROL_UID))
})

test('each bridge has a uid of its own, and no privilege, in every thread', () => {
  for (const pid of guests.map(bridgeOf)) expect(credentialsOf(pid)).toEqual(unprivileged(BRIDGE_UID_BASE + pid))
})

test('each bridge has a network namespace of its own, with a route to its guest and no other', () => {
  const pids = [process.pid, ...guests.map(bridgeOf)]
  expect(new Set(pids.map((pid) => readlinkSync(`/proc/${pid}/ns/net`))).size).toBe(3)
  const routes = readFileSync(`/proc/${bridgeOf(guests[0])}/net/route`, 'utf8')
  const guest = Buffer.from(GUEST_ADDRESS.split('.').map(Number)).reverse().toString('hex').toUpperCase()
  expect(routes.trim().split('\n').slice(1)).toEqual([expect.stringMatching(`^gateway\t${guest}\t.*\tFFFFFFFF\t`)])
})

test('a bridge sees no file but two sockets, and holds none of the data folder open', () => {
  const pid = bridgeOf(guests[0])
  expect(readdirSync(`/proc/${pid}/root`).sort()).toEqual([BRIDGE_SOCKET, UPLINK_SOCKET])
  const held = readdirSync(`/proc/${pid}/fd`).map((fd) => readlinkSync(`/proc/${pid}/fd/${fd}`))
  expect(held.filter((path) => path.startsWith(server.dataDir))).toEqual([])
})

describe('even from inside the data folder', () => {
  function openAs(uid: number, path: string): string {
    using data = new SocketFolder(server.dataDir)
    try {
      asUser({ uid, gid: uid, groups: [] }, () => closeSync(openSync(data.pathOf(path), 'r')))
      return 'opened'
    } catch (error) {
      return (error as NodeJS.ErrnoException).code ?? ''
    }
  }
  const inData = (path: string) => path.slice(server.dataDir.length + 1)
  const filesOf = ({ folder }: GuestNote) =>
    [join(folder, 'disk'), join(folder, 'guest.json'), jailIn(folder)].map(inData)
  const KEYS = ['control/master-key.json', 'control/berth.db']

  // A user may well pass a folder that anyone can enter.
  beforeAll(() => chmodSync(server.dataDir, 0o755))

  test("a bridge's uid can read neither the keys nor another sandbox's files", () => {
    const uid = BRIDGE_UID_BASE + bridgeOf(guests[0])
    expect(openAs(uid, '.')).toBe('opened')
    for (const path of [...KEYS, 'env', 'snapshots', 'sockets', ...filesOf(guests[1])]) {
      expect([path, openAs(0, path), openAs(uid, path)]).toEqual([path, 'opened', 'EACCES'])
    }
  })

  test("the control process's uid can read its keys, and no sandbox's files", () => {
    for (const path of KEYS) expect(openAs(CONTROL_UID, path)).toBe('opened')
    for (const path of ['snapshots', ...filesOf(guests[0])]) expect(openAs(CONTROL_UID, path)).toBe('EACCES')
  })
})

describe('verifiers cannot sign', () => {
  const SIGNING =
    /createPrivateKey|generateKeyPair\w*\("ed25519|\bcreateSign\b|subtle\.(sign|importKey)|tokenSecret|master-key/
  /** A worker signs its requests to S3, with a key for HMAC alone. */
  const HMAC = /subtle\.(sign\("HMAC"|importKey\("raw",[^,]*,\{name:"HMAC")/g

  test('of the bundled programs, only the control process contains a signer', async () => {
    const signers: string[] = []
    for (const name of ['control', 'worker', 'bridge', 'agent', 'sudo', 'interpreter'])
      if (SIGNING.test((await bundle(name)).replace(HMAC, ''))) signers.push(name)
    expect(signers).toEqual(['control'])
  })

  const PAGE = 4 * KiB

  /** The pages of a process that are writable and in memory. Most of what it has mapped is not. */
  function residentMemory(pid: number): Buffer {
    const [memory, pagemap] = [openSync(`/proc/${pid}/mem`, 'r'), openSync(`/proc/${pid}/pagemap`, 'r')]
    const regions = readFileSync(`/proc/${pid}/smaps`, 'utf8').matchAll(
      /^(\w+)-(\w+) rw-p.*(?:\n.*){1,4}\nRss: +[1-9]/gm,
    )
    const pages: Buffer[] = []
    for (const [, from = '', to = ''] of regions) {
      const [start, end] = [Number.parseInt(from, 16), Number.parseInt(to, 16)]
      const entries = Buffer.alloc(((end - start) / PAGE) * 8)
      readSync(pagemap, entries, { position: (start / PAGE) * 8 })
      for (let index = 0; index * 8 < entries.length; index++) {
        if (((entries[index * 8 + 7] as number) & 0x80) === 0) continue
        pages.push(Buffer.alloc(PAGE))
        readSync(memory, pages.at(-1) as Buffer, { position: start + index * PAGE })
      }
    }
    for (const fd of [memory, pagemap]) closeSync(fd)
    return Buffer.concat(pages)
  }

  test('of the running processes, only the control process holds a private key', () => {
    const stored = keysOf(server)
    const { keys, tokenSecret } = stored.secrets
    const { d = '', x = '' } = keys[0] ?? {}
    const secrets = [d, Buffer.from(d, 'base64url'), tokenSecret, stored.clusterAuthority.key.split('\n')[2]]
    const holdsAny = (pid: number, needles = secrets) => {
      const memory = residentMemory(pid)
      return needles.some((needle) => memory.includes(needle))
    }
    const { bridge, runtime } = guests[0].guest.processes
    expect(holdsAny(server.pidOf('control'))).toBe(true)
    expect(holdsAny(server.pidOf('w1'), [Buffer.from(x, 'base64url')])).toBe(true)
    expect([server.pidOf('w1'), bridge.pid, runtime.pid].filter((pid) => holdsAny(pid))).toEqual([])
  })
})
