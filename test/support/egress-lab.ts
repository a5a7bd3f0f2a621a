import { createSocket } from 'node:dgram'
import { once } from 'node:events'
import { mkdtempSync, rmSync, writeFileSync } from 'node:fs'
import * as http from 'node:http'
import * as https from 'node:https'
import { type AddressInfo, createServer, type Server as Listener, type Socket } from 'node:net'
import { networkInterfaces, tmpdir } from 'node:os'
import { join } from 'node:path'
import { decode, encode } from 'dns-packet'
import { meet } from '../../src/cli/setup/requirements.ts'
import { run } from '../../src/common/run.ts'
import { type AuthorityKeys, certifyHost, generateAuthority } from '../../src/control/certificates.ts'
import { Server } from './server.ts'

// The mocks' addresses are from the ranges kept for documentation. The lab's servers open only the first range.
export const [OPENED, UNOPENED] = ['198.51.100.0/24', '203.0.113.0/24']
export const [A, B, C] = ['198.51.100.1', '198.51.100.2', '198.51.100.3']
export const HIDDEN = '203.0.113.1'
export const EVERYTHING = '0.0.0.0/0'

const [SERVER_FAILURE, NO_SUCH_NAME] = [2, 3]

/** Runs a command in a new, empty network, where a lab can start. Gives the last lines that it printed. */
export async function inEmptyNetwork(command: string[], say = console.log): Promise<string[]> {
  await meet([{ need: 'ip', package: 'iproute2', problem: Bun.which('ip') ? undefined : 'not installed' }], say)
  return run(['unshare', '--net', '--', ...command], say)
}

async function requireNoWayOut(): Promise<void> {
  const routes = await Promise.all(['-4', '-6'].map((family) => Bun.$`ip ${family} route show table all`.text()))
  if (routes.join('').trim() || Object.keys(networkInterfaces()).length > 0)
    throw new Error('the egress lab starts only in an empty network: run it with inEmptyNetwork')
}

/** A small internet of mocks: a resolver, and whatever a test serves. Nothing else can be reached from it. */
export class Lab {
  /** What the resolver answers. A name that starts with `slow` is never answered. */
  readonly zone = new Map([
    ['a.test', A],
    ['b.test', B],
    ['c.test', C],
    ['hidden.test', HIDDEN],
  ])
  /** Names for which the resolver reports a failure of its own. */
  readonly failing = new Set<string>()
  /** Every name that the resolver was asked for. */
  readonly queries: string[] = []
  /** The address at which each connection to a mock arrived. */
  readonly arrivals: string[] = []
  readonly folder = mkdtempSync(join(tmpdir(), 'berth-lab-'))
  readonly #listeners: Listener[] = []
  readonly #sockets = new Set<Socket>()
  readonly #resolver = createSocket('udp4', (query, { address, port }) => {
    const { id, questions = [] } = decode(query)
    const name = questions[0]?.name ?? ''
    this.queries.push(name)
    if (name.startsWith('slow')) return
    const data = this.failing.has(name) ? undefined : this.zone.get(name)
    const flags = data ? 0 : this.failing.has(name) ? SERVER_FAILURE : NO_SUCH_NAME
    const answers = data ? [{ type: 'A' as const, name, data, ttl: 0 }] : []
    this.#resolver.send(encode({ id, type: 'response', flags, questions, answers }), port, address)
  })

  /** Workers trust `authority` for upstreams. Guests do not. */
  private constructor(readonly authority: AuthorityKeys) {
    writeFileSync(join(this.folder, 'ca.pem'), authority.cert)
  }

  static async start(): Promise<Lab> {
    await requireNoWayOut()
    await run(['ip', 'link', 'set', 'lo', 'up'])
    // As routes: an interface's addresses would be the machine's own, and closed.
    for (const range of [OPENED, UNOPENED]) await run(['ip', 'route', 'add', 'local', range, 'dev', 'lo'])
    const lab = new Lab(await generateAuthority('Lab'))
    await once(lab.#resolver.bind(0, '127.0.0.1'), 'listening')
    return lab
  }

  get dnsServer(): string {
    return `127.0.0.1:${this.#resolver.address().port}`
  }

  /** A Berth whose sandboxes reach this lab. */
  startServer(...flags: string[]): Promise<Server> {
    const server = new Server(flags)
    const ca = join(this.folder, 'ca.pem')
    server.egressFlags = ['--egress-open', OPENED, '--dns-server', this.dnsServer, '--upstream-ca', ca]
    return server.start()
  }

  /** At every mock address. Gives the port. */
  async listen(listener: Listener, port = 0): Promise<number> {
    this.#listeners.push(listener)
    listener.on('connection', (socket: Socket) => {
      this.arrivals.push(socket.localAddress ?? '')
      this.#sockets.add(socket.on('error', () => {}).on('close', () => this.#sockets.delete(socket)))
    })
    await once(listener.listen({ port, host: '0.0.0.0', backlog: 4096 }), 'listening')
    return (listener.address() as AddressInfo).port
  }

  tcp(serve: (socket: Socket) => void): Promise<number> {
    return this.listen(createServer({ allowHalfOpen: true }, serve))
  }

  http(serve: http.RequestListener, port = 0): Promise<number> {
    return this.listen(http.createServer(serve), port)
  }

  async https(name: string, serve: http.RequestListener, port = 0, authority = this.authority) {
    const server = https.createServer(await certifyHost(authority, name), serve)
    return { server, port: await this.listen(server, port) }
  }

  close(): void {
    for (const listener of this.#listeners) listener.close()
    for (const socket of this.#sockets) socket.destroy()
    this.#resolver.close()
    rmSync(this.folder, { recursive: true })
  }
}

/** Answers with the address that was reached, for a test to tell the mocks apart. */
export const sayAddress: http.RequestListener = (request, response) => response.end(request.socket.localAddress)
