import { once } from 'node:events'
import { chownSync, writeSync } from 'node:fs'
import { createServer, Socket } from 'node:net'
import { SocketLink } from '../channels/socket-link.ts'
import { BerthError, hasCode } from '../common/errors.ts'
import { limits } from '../common/limits.ts'
import { systemClock } from '../linux/clock.ts'
import { becomeUser, changeRoot } from '../linux/privileges.ts'
import { peerCredentials } from '../linux/unix-sockets.ts'
import {
  BRIDGE_FREEZER_FD,
  BRIDGE_SOCKET,
  BRIDGE_TRANSPORT_FD,
  BRIDGE_UID_BASE,
  type BridgeCalls,
  type BridgeConfig,
  type Served,
} from '../wire/bridge-calls.ts'
import type { ManagerCalls } from '../wire/manager-calls.ts'
import { AGENT_PROTOCOL } from '../wire/operations.ts'
import { Rpc } from '../wire/rpc.ts'
import { SyncScanner, syncRequest } from '../wire/sync.ts'
import { Gateway } from './gateway/gateway.ts'
import { Relay } from './relay.ts'

/** Holds one generation's transport. It starts as root only to shut itself into an empty folder. */
export async function runBridge(config: BridgeConfig): Promise<void> {
  const uid = BRIDGE_UID_BASE + process.pid
  const guest = new SocketLink(new Socket({ fd: BRIDGE_TRANSPORT_FD, readable: true, writable: true }), {
    hostile: true,
  })
  chownSync(config.jail, uid, uid)
  changeRoot(config.jail)
  becomeUser(uid)

  let manager: { link: SocketLink; rpc: Rpc } | undefined
  const ask = (method: keyof ManagerCalls) => (request?: unknown) =>
    (manager?.rpc.call(method, request) ?? Promise.reject(new Error('no manager is connected'))) as Promise<never>
  const toManager: ManagerCalls = {
    violation: ask('violation'),
    resolve: ask('resolve'),
    injection: ask('injection'),
    trustedRoots: ask('trustedRoots'),
    decided: ask('decided'),
  }
  const setFrozen = (frozen: boolean) =>
    void writeSync(BRIDGE_FREEZER_FD, frozen ? config.freezer.freeze : config.freezer.thaw, 0)
  const gateway: Gateway = new Gateway(toManager, () => relay.isLive)
  const relay = new Relay(guest, systemClock, setFrozen, (open) => gateway.checkPort(open))

  let isKeptAwake = false
  relay.mayDoze = () => config.freezesWhenIdle && !isKeptAwake && gateway.isQuiet

  guest.filter = () => undefined
  guest.onFrame = (frame) => {
    relay.fromGuest(frame)
    // An agent that acknowledges what it has not read would otherwise fill this process's memory.
    if (guest.backlog > limits.guestBacklog && !guest.socket.isPaused()) {
      guest.socket.pause().once('drain', () => guest.socket.resume())
    }
  }
  guest.onClose = async (reason) => {
    if (hasCode(reason, 'protocol')) await toManager.violation(reason.message).catch(() => {})
    process.exit(0)
  }

  let served: Served | undefined
  let released: SocketLink | undefined
  const calls = (link: SocketLink): BridgeCalls => ({
    identify: async (claim) => (served ??= claim),
    async release() {
      if (released === link) return
      relay.fence()
      await synchronize(guest)
      released = link
      if (manager?.link === link) relay.connect(link)
    },
    async open(state) {
      isKeptAwake = false
      gateway.activate(state)
      relay.open()
      gateway.carryOn()
    },
    fence: async () => relay.fence(),
    async keepAwake(isKept) {
      isKeptAwake = isKept
      relay.review()
    },
    resetOutbound: async () => gateway.resetOutbound(),
    async lease({ until, keys }) {
      gateway.keys = keys
      relay.lease(until)
      gateway.carryOn()
    },
  })

  const server = createServer((socket) => {
    if (peerCredentials(socket).uid !== 0) return void socket.destroy()
    manager?.link.close(new Error('another manager connected'))
    const link = new SocketLink(socket)
    const service = calls(link)
    const rpc = new Rpc(link, (method, request) => service[method as keyof BridgeCalls](request as never))
    link.onFrame = (frame) => rpc.receive(frame) || relay.fromManager(frame)
    link.onClose = (reason) => {
      rpc.close(reason)
      relay.connect(undefined)
    }
    manager = { link, rpc }
  })
  await gateway.listen()
  await once(server.listen(`/${BRIDGE_SOCKET}`), 'listening')
}

/** Agrees on a frame boundary with the agent, which also voids every channel of the last manager. */
function synchronize(guest: SocketLink): Promise<void> {
  const nonce = crypto.getRandomValues(Buffer.alloc(16))
  const scanner = new SyncScanner(nonce)
  return new Promise((resolve) => {
    guest.restartParser()
    guest.filter = (chunk) => {
      const answer = scanner.push(chunk)
      if (!answer) return undefined
      if (answer.protocol > AGENT_PROTOCOL) {
        throw new BerthError(
          'protocol',
          `the agent speaks protocol ${answer.protocol}, which is newer than this Berth's`,
        )
      }
      guest.filter = undefined
      resolve()
      return answer.rest
    }
    guest.send(syncRequest(nonce))
  })
}
