import type { IncomingMessage, ServerResponse } from 'node:http'
import type { Duplex } from 'node:stream'
import { connect as connectTls } from 'node:tls'
import {
  forwardRequest,
  forwardUpgrade,
  type Header,
  hasBody,
  headersToForward,
  requirePlainFraming,
} from '../../channels/http-forward.ts'
import { BerthError, messageOf } from '../../common/errors.ts'
import type { Caller } from '../../control/authority.ts'
import type { PortSettings } from '../../control/store/sandboxes.ts'
import type { Router } from '../../routing/router.ts'
import { noteOn } from '../request-log.ts'
import { isGone } from '../responses.ts'
import { type PortConnection, PortPool } from './port-pool.ts'
import { PortSocket } from './port-socket.ts'

const SAFE_METHODS = ['GET', 'HEAD', 'OPTIONS']

/** An application may use the two common names for its own tokens, so those go only if the value is one of Berth's. */
const isBerths = ([name, value]: Header) =>
  /^e2b-(sandbox-id|sandbox-port|traffic-access-token)$/i.test(name) ||
  (/^x-(api-key|access-token)$/i.test(name) && /^(e2b_[0-9a-f]{40}|[0-9a-f]{16}-[0-9a-f]{64})$/.test(value))

interface PortTarget {
  sandbox: string
  port: number
}

/** HTTP to service ports. */
export class PortProxy {
  /** One for each sandbox, port and token, so a pooled connection never serves another's request. */
  readonly #pools = new Map<string, PortPool>()

  constructor(private readonly router: Router) {}

  async serve(request: IncomingMessage, response: ServerResponse, target: PortTarget): Promise<void> {
    const { key, connect, createConnection, headers } = await this.#prepare(request, target)
    if (isGone(response)) return
    const agent = this.#poolFor(key, connect)
    // A connection that this request opens is logged under its ID, and not that of the pool's first.
    agent.connect = connect
    agent.dropStalled()
    try {
      await forwardRequest(request, response, { agent }, headers).catch((error) => {
        // A pooled connection may have died unnoticed. Only what changes nothing is sent twice.
        const isRepeatable = SAFE_METHODS.includes(request.method ?? '') && !hasBody(request)
        if (!error.reused || !isRepeatable || isGone(response)) throw error
        return forwardRequest(request, response, { createConnection }, headers)
      })
    } catch (error) {
      throw explained(target, error)
    }
  }

  async upgrade(request: IncomingMessage, client: Duplex, target: PortTarget): Promise<void> {
    const { createConnection, headers } = await this.#prepare(request, target)
    await forwardUpgrade(request, client, { createConnection }, headers).catch((error) =>
      Promise.reject(explained(target, error)),
    )
  }

  async #prepare(request: IncomingMessage, { sandbox, port }: PortTarget) {
    const note = Object.assign(noteOn(request), { route: 'port' })
    requirePlainFraming(request)
    const token = String(request.headers['e2b-traffic-access-token'] ?? '')
    const args = { port, protocol: 'http' } as const
    const { ports } = await this.router.screen({ sandbox, token }, 'joinPort', args)
    note.sandbox = sandbox
    // Or a visitor to a public port could have a pool and a cached route for each token that it makes up.
    const caller: Caller = { sandbox, token: ports?.isPrivate ? token : '', requestId: note.requestId }
    const connect = (): PortConnection => {
      const operation = this.router.open(caller, 'joinPort', args)
      const socket = new PortSocket(operation)
      // The capability has already established which server this is, and its certificate is rarely a real one.
      return { operation, socket: ports?.https.includes(port) ? secured(socket) : socket }
    }
    const key = `${sandbox} ${port} ${caller.token}`
    return { key, connect, createConnection: () => connect().socket, headers: headersFor(request, port, ports) }
  }

  #poolFor(key: string, connect: () => PortConnection): PortPool {
    const pool: PortPool =
      this.#pools.get(key) ??
      new PortPool(connect, (count) => (count > 0 ? this.#pools.set(key, pool) : this.#pools.delete(key)))
    return pool
  }
}

function secured(socket: PortSocket): Duplex {
  const secure = connectTls({ socket, rejectUnauthorized: false })
  socket.on('error', (error) => secure.destroy(error))
  return secure.on('close', () => socket.destroy())
}

function headersFor(request: IncomingMessage, port: number, settings: PortSettings | undefined): Header[] {
  const headers = headersToForward(request).filter((header) => !isBerths(header))
  const mask = settings?.maskHost?.replaceAll(/\$\{PORT\}/g, String(port))
  return mask ? headers.map(([name, value]) => [name, name.toLowerCase() === 'host' ? mask : value]) : headers
}

const explained = ({ port }: PortTarget, error: unknown) =>
  error instanceof BerthError
    ? error
    : new BerthError('bad_gateway', `the server on port ${port} gave no valid answer: ${messageOf(error)}`)
