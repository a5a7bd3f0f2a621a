import { once } from 'node:events'
import { Agent, createServer, type IncomingMessage } from 'node:http'
import type { Socket } from 'node:net'
import type { Duplex } from 'node:stream'
import { connect, createSecureContext, type SecureContext, TLSSocket } from 'node:tls'
import {
  forwardRequest,
  forwardUpgrade,
  type Header,
  headersToForward,
  hostOf,
  refuseUpgrade,
  requirePlainFraming,
} from '../../channels/http-forward.ts'
import { BerthError, errorCodes, messageOf } from '../../common/errors.ts'
import { limits } from '../../common/limits.ts'
import { toHostName } from '../../wire/egress.ts'
import type { ManagerCalls } from '../../wire/manager-calls.ts'

const PIPELINED_REQUESTS = 16

const explained = (name: string, error: unknown) =>
  error instanceof BerthError
    ? error
    : new BerthError('bad_gateway', `${name} could not be reached or verified: ${messageOf(error)}`)

/** Stands in for a host towards the guest, and adds credentials to each request on its way there. */
export class Injector {
  #roots: SecureContext | undefined

  constructor(private readonly manager: Pick<ManagerCalls, 'injection' | 'trustedRoots'>) {}

  /** `name` is the guest's SNI. `dial` reaches an address that the name really has. */
  async serve(guest: Socket, name: string, dial: () => Promise<Duplex>): Promise<void> {
    const { cert, key } = await this.manager.injection(name)
    if (guest.destroyed) return
    const agent = new Agent({ keepAlive: true, maxSockets: 1 })
    agent.createConnection = (_, done) => {
      const report = done as (error: unknown, socket?: Duplex) => void
      this.#verified(name, dial).then((socket) => report(null, socket), report)
      return undefined
    }

    let unanswered = 0
    const server = createServer({ requestTimeout: 0, maxHeaderSize: limits.headers }, async (request, response) => {
      // Each costs a call to the control plane, so a guest may not pile them up.
      if (++unanswered > PIPELINED_REQUESTS) return void guest.destroy()
      try {
        await forwardRequest(request, response, { agent }, await this.#headersFor(request, name))
      } catch (cause) {
        // A client tries again by itself when a kept connection closes under it, but not after a 502.
        if (response.headersSent || (cause as { reused?: boolean }).reused) return void guest.destroy()
        const { code, message } = explained(name, cause)
        response
          .writeHead(errorCodes[code].http, 'Refused', { connection: 'close' })
          .end(`Berth's gateway: ${message}\n`)
      } finally {
        unanswered--
      }
    })
    server.on('upgrade', async (request, client, early) => {
      try {
        client.unshift(early)
        await forwardUpgrade(request, client, { agent }, await this.#headersFor(request, name))
      } catch (cause) {
        refuseUpgrade(client, explained(name, cause))
      }
    })
    const secure = new TLSSocket(guest, {
      isServer: true,
      secureContext: createSecureContext({ cert, key }),
      ALPNProtocols: ['http/1.1'],
    })
    secure.on('error', () => guest.destroy()).on('close', () => agent.destroy())
    guest.on('close', () => agent.destroy())
    server.emit('connection', secure)
  }

  /** No request is written to an upstream until its certificate has been checked against the name. */
  async #verified(name: string, dial: () => Promise<Duplex>): Promise<Duplex> {
    this.#roots ??= createSecureContext({ ca: await this.manager.trustedRoots() })
    const socket = await dial()
    const upstream = connect({ socket, servername: name, secureContext: this.#roots, rejectUnauthorized: true })
    upstream.on('close', () => socket.destroy()).on('error', () => socket.destroy())
    socket.on('close', () => socket.readableEnded || upstream.destroy(new Error('the connection was cut')))
    await once(upstream, 'secureConnect')
    return upstream
  }

  async #headersFor(request: IncomingMessage, name: string): Promise<Header[]> {
    requirePlainFraming(request)
    // A shared front end would hand the request, and the credentials, to whichever site Host names.
    if (toHostName(hostOf(request).replace(/:\d+$/, '')) !== name) {
      throw new BerthError('permission_denied', `the Host header must be ${name}, as in the TLS handshake`)
    }
    if (request.method === 'TRACE') throw new BerthError('permission_denied', 'TRACE would echo the credentials')
    // Asked for each request, so that a changed or deleted secret takes effect at once.
    const added = Object.entries((await this.manager.injection(name)).headers)
    const replaced = new Set(added.map(([header]) => header.toLowerCase()))
    return [...headersToForward(request).filter(([header]) => !replaced.has(header.toLowerCase())), ...added]
  }
}
