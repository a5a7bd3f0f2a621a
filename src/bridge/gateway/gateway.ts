import { createSocket } from 'node:dgram'
import { once } from 'node:events'
import { createServer } from 'node:net'
import type { KeyBundle } from '../../identity/key-bundle.ts'
import type { Verdict } from '../../identity/verdict.ts'
import type { GatewayState } from '../../wire/bridge-calls.ts'
import { GATEWAY_DNS_PORT, GATEWAY_TCP_PORT } from '../../wire/egress.ts'
import type { Frame } from '../../wire/frame.ts'
import type { ManagerCalls } from '../../wire/manager-calls.ts'
import type { Egress } from './egress.ts'
import { Gate } from './gate.ts'
import type { PortCheck } from './port-check.ts'

// Most sandboxes use neither half, so each is loaded when it is first needed: that keeps a bridge small and quick.
const loadEgress = () => (require('./egress.ts') as typeof import('./egress.ts')).Egress
const loadPortCheck = () => (require('./port-check.ts') as typeof import('./port-check.ts')).PortCheck

const NOTHING = { allow: [], deny: ['0.0.0.0/0'], inject: [] }

/** One execution's network gateway: service ports in, governed traffic out. It does neither until activated. */
export class Gateway {
  keys: KeyBundle | undefined
  #state: GatewayState | undefined
  #egress: Egress | undefined
  #portCheck: PortCheck | undefined
  readonly #gate: Gate

  constructor(
    private readonly manager: ManagerCalls,
    mayFlow: () => boolean,
  ) {
    this.#gate = new Gate(() => Boolean(this.#state) && mayFlow())
  }

  /** False while a connection is open: the guest's kernel may still be sending for a process that has ended. */
  get isQuiet(): boolean {
    return this.#egress?.isQuiet ?? true
  }

  /** Established connections stay, unless the new policy denies them. New opens need the new identity. */
  activate(state: GatewayState): void {
    this.#state = state
    this.#egress?.setPolicy(state.egress)
  }

  /** Call it when `mayFlow` may have turned true. */
  carryOn(): void {
    this.#gate.recheck()
  }

  resetOutbound(): void {
    this.#egress?.cutAll()
  }

  checkPort(open: Frame): Verdict {
    if (!this.#state || !this.keys) return { verdict: 'RefreshRoute', reason: 'no_record' }
    this.#portCheck ??= new (loadPortCheck())()
    return this.#portCheck.check(open, this.#state.identity, this.keys, Date.now())
  }

  async listen(): Promise<void> {
    const tcp = createServer({ allowHalfOpen: true, pauseOnConnect: true, noDelay: true }, (guest) => {
      void this.#loadedEgress().accept(guest.on('error', () => {}))
    })
    const dns = createSocket('udp4', async (query, { address, port }) => {
      const answer = await this.#loadedEgress().answer(query)
      // A guest can forge port 0, to which `send` throws.
      if (answer && port > 0) dns.send(answer, port, address, () => {})
    })
    await Promise.all([
      once(tcp.listen(GATEWAY_TCP_PORT, '127.0.0.1'), 'listening'),
      once(dns.bind(GATEWAY_DNS_PORT, '127.0.0.1'), 'listening'),
    ])
    for (const listener of [tcp, dns]) listener.on('error', () => {})
  }

  #loadedEgress(): Egress {
    this.#egress ??= new (loadEgress())(this.#state?.egress ?? NOTHING, this.manager, this.#gate)
    return this.#egress
  }
}
