import { Agent, type ClientRequest } from 'node:http'
import type { Duplex } from 'node:stream'
import { SECOND } from '../../common/limits.ts'

/** Below the 5 s after which many servers close an idle connection, so that the two rarely cross. */
const IDLE = 2 * SECOND
const IDLE_CONNECTIONS = 64

export interface PortConnection {
  socket: Duplex
  operation: { isStalled: boolean }
}

/** Connections to one port of one sandbox. `counted` learns how many there are whenever that changes. */
export class PortPool extends Agent {
  #count = 0
  readonly #operations = new WeakMap<Duplex, PortConnection['operation']>()
  readonly #stopWatching = new WeakMap<Duplex, () => void>()

  constructor(
    public connect: () => PortConnection,
    private readonly counted: (count: number) => void,
  ) {
    super({ keepAlive: true, maxFreeSockets: IDLE_CONNECTIONS })
  }

  /** Call it before each request. A stalled connection may be about to end with a pause, where a new one would wake it. */
  dropStalled(): void {
    for (const socket of Object.values(this.freeSockets).flat()) {
      if (socket && this.#operations.get(socket)?.isStalled) socket.destroy()
    }
  }

  override createConnection(): Duplex {
    const { socket, operation } = this.connect()
    this.#operations.set(socket, operation)
    this.counted(++this.#count)
    return socket.on('close', () => this.counted(--this.#count))
  }

  /** An idle server has nothing to say. Its end would fail the next request, and its bytes would answer it. */
  override keepSocketAlive(socket: Duplex): boolean {
    const drop = () => socket.destroy()
    const timer = setTimeout(drop, IDLE)
    socket.on('data', drop).on('end', drop).resume()
    this.#stopWatching.set(socket, () => {
      clearTimeout(timer)
      socket.off('data', drop).off('end', drop)
    })
    return socket.readable
  }

  override reuseSocket(socket: Duplex, request: ClientRequest): void {
    this.#stopWatching.get(socket)?.()
    super.reuseSocket(socket, request)
  }
}
