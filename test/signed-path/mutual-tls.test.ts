import { afterAll, expect, test } from 'bun:test'
import { once } from 'node:events'
import { mkdtempSync, rmSync } from 'node:fs'
import { createServer, type Socket } from 'node:net'
import { tmpdir } from 'node:os'
import { join } from 'node:path'
import * as tls from 'node:tls'
import {
  ClusterNetwork,
  type PeerName,
  type ServeStranger,
  STRANGERS_AT_ONCE,
  type TlsCredentials,
} from '../../src/channels/cluster-network.ts'
import { join as joinCluster } from '../../src/channels/join.ts'
import { generatePeerKey } from '../../src/channels/peer-keys.ts'
import { SocketFolder } from '../../src/channels/socket-folder.ts'
import { SocketLink } from '../../src/channels/socket-link.ts'
import { certify, generateAuthority } from '../../src/control/certificates.ts'
import { serveJoins } from '../../src/control/joining.ts'
import type { WorkerId } from '../../src/identity/execution.ts'
import type { Hello } from '../../src/wire/cluster-calls.ts'
import { encodeFrame, FrameType, payloadOf } from '../../src/wire/frame.ts'
import { trustKeyOf } from '../../src/wire/join-calls.ts'
import { LinkPool } from '../../src/wire/link-pool.ts'
import { until } from '../support/until.ts'

const folder = mkdtempSync(join(tmpdir(), 'berth-tls-'))
const sockets = new SocketFolder(folder)
afterAll(() => {
  sockets[Symbol.dispose]()
  rmSync(folder, { recursive: true })
})

const [authority, stranger] = await Promise.all([generateAuthority(), generateAuthority()])
const CONTROL: Hello = { role: 'control', edge: { name: 'edge', boot: 1 } }
const W1 = { role: 'worker', worker: 'w1' as WorkerId } as const
const W2 = { role: 'worker', worker: 'w2' as WorkerId } as const

/** Whoever issued them, their holder trusts the cluster's authority. */
async function credentialsOf(peer: PeerName, issuer = authority): Promise<TlsCredentials> {
  const { key, publicKey } = generatePeerKey()
  return { ...(await certify(issuer, peer, publicKey, 3_600_000)), ca: authority.cert, key }
}

/** Echoes frames to whoever it accepts. */
async function listening(self: Hello, credentials: TlsCredentials, stranger?: ServeStranger) {
  const accepted: Hello[] = []
  const network = new ClusterNetwork(self, sockets, credentials)
  const address = await network.listen(
    'tls://127.0.0.1:0',
    (link, peer) => {
      accepted.push(peer)
      link.onFrame = (frame) => link.send(frame)
    },
    stranger,
  )
  // So every check below is of a listener whose certificate has been renewed.
  network.renew(credentials)
  return { address, accepted }
}

const edge = new ClusterNetwork(CONTROL, sockets, await credentialsOf(CONTROL))
const control = await listening(CONTROL, await credentialsOf(CONTROL))
const joinToken = 'the token'
const keyring = { keys: { clusterAuthority: authority }, clusterId: 'cluster' }
const joins = serveJoins({ joinToken, certificateMs: 60_000, keyring, fleet: { find: async () => undefined } })
const joinable = await listening(CONTROL, await credentialsOf(CONTROL), joins)
const uncertified = () =>
  tls.connect({ host: '127.0.0.1', port: Number(new URL(joinable.address).port), rejectUnauthorized: false })

/** Greets the control plane as w1 over a bare TLS socket, and says whether a frame then comes back. */
function greetAsW1(options: tls.ConnectionOptions, { address } = control): Promise<'served' | 'closed'> {
  const port = Number(new URL(address).port)
  const link = new SocketLink(
    tls.connect({ host: '127.0.0.1', port, servername: 'control.berth', ca: authority.cert, ...options }),
  )
  link.send(encodeFrame(FrameType.call, 0, { payload: JSON.stringify(W1) }))
  link.send(encodeFrame(FrameType.data, 1, { payload: 'echo' }))
  return new Promise<'served' | 'closed'>((resolve) => {
    link.onFrame = (frame) => payloadOf(frame).toString() === 'echo' && resolve('served')
    link.onClose = () => resolve('closed')
  }).finally(() => link.close(new Error('done')))
}

test('two certified peers name themselves and exchange frames', async () => {
  const worker = await listening(W1, await credentialsOf(W1))
  const link = await edge.dial(worker.address, W1)
  const echo = new Promise((resolve) => (link.onFrame = (frame) => resolve(payloadOf(frame).toString())))
  link.send(encodeFrame(FrameType.data, 1, { payload: 'hello' }))
  expect(await echo).toBe('hello')
  expect(worker.accepted).toEqual([CONTROL])
  link.close(new Error('done'))
})

test('a listener serves a client whose certificate bears its name out', async () => {
  expect(await greetAsW1(await credentialsOf(W1))).toBe('served')
  expect(control.accepted.splice(0)).toEqual([W1])
})

test.each([
  ['no certificate', async () => ({})],
  ["another authority's certificate", () => credentialsOf(W1, stranger)],
  ["another worker's certificate", () => credentialsOf(W2)],
  ["a pod's certificate, and no word of its UID", () => credentialsOf({ ...W1, podUid: 'uid' })],
  ["the control plane's certificate", () => credentialsOf(CONTROL)],
  ['TLS 1.2', async () => ({ ...(await credentialsOf(W1)), maxVersion: 'TLSv1.2' as const })],
])('a listener refuses a client with %s', async (_, options) => {
  expect(await greetAsW1(await options())).toBe('closed')
  expect(await greetAsW1(await options(), joinable)).toBe('closed')
  expect([control.accepted, joinable.accepted]).toEqual([[], []])
})

test('a client with no certificate gets no answers to pings, which it could leave to pile up', async () => {
  const link = new SocketLink(uncertified(), { hostile: true })
  link.send(encodeFrame(FrameType.ping, 0))
  const outcome = await new Promise((resolve) => {
    link.onFrame = () => resolve('answered')
    link.onClose = () => resolve('closed')
  })
  link.close(new Error('done'))
  expect(outcome).toBe('closed')
})

test('idle connections do not keep a worker from joining', async () => {
  const idle: Socket[] = []
  while (idle.length < STRANGERS_AT_ONCE) {
    const socket = uncertified().on('error', () => {})
    idle.push(socket.resume())
    await once(socket, 'secureConnect')
  }
  const secrets = { trustKey: trustKeyOf(joinToken), credential: { kind: 'join', token: joinToken } } as const
  expect(await joinCluster(joinable.address, W1.worker, secrets)).toMatchObject({ ca: authority.cert })
  await until(() => idle.some(({ destroyed }) => destroyed))
  for (const socket of idle) socket.destroy()
})

test("a worker refuses another worker, whether it gives its own name or the control plane's", async () => {
  const worker = await listening(W1, await credentialsOf(W1))
  await expect(new ClusterNetwork(W2, sockets, await credentialsOf(W2)).dial(worker.address, W1)).rejects.toThrow()
  const posing = new ClusterNetwork(CONTROL, sockets, await credentialsOf(W2)).dial(worker.address, W1)
  // The worker's own greeting may or may not leave before it hangs up.
  await new Promise((closed) => posing.then((link) => (link.onClose = closed), closed))
  expect(worker.accepted).toEqual([])
})

test.each([
  ["another authority's certificate", () => credentialsOf(W1, stranger), W1],
  ["another worker's certificate", () => credentialsOf(W2), W1],
  ['another name, though certified', () => credentialsOf(W2), W2],
  ["the right certificate, and another worker's greeting", () => credentialsOf(W1), W2],
])('the edge gets no link to a listener with %s', async (_, credentials, self) => {
  const { address } = await listening(self, await credentials())
  await expect(edge.dial(address, W1)).rejects.toMatchObject({
    code: 'no_answer',
    message: expect.stringContaining('cannot reach w1.worker.berth'),
  })
})

test('a link that closes just after its greeting is dialled again', async () => {
  const greeting = encodeFrame(FrameType.call, 0, { payload: JSON.stringify(W1) })
  const dying = (socket: Socket) =>
    socket
      .on('error', () => {})
      .resume()
      .end(Buffer.concat([greeting, Buffer.alloc(20, 0xff)]))
  await using worker = createServer(dying)
  await once(worker.listen(sockets.pathOf('w1.sock')), 'listening')
  let closures = 0
  const pool = new LinkPool(
    ({ address }) => edge.dial(address, W1),
    () => ({ closed: () => closures++ }),
  )
  const target = { worker: W1.worker, address: 'unix:w1.sock' }
  await pool.get(target)
  await until(() => closures === 1)
  expect(pool.peek(target)).toBeUndefined()
})
