import { connect, type Socket } from 'node:net'
import { Duplex } from 'node:stream'
import { readLine } from '../../channels/first-bytes.ts'
import { BerthError } from '../../common/errors.ts'
import { MINUTE } from '../../common/limits.ts'
import { UPLINK_SOCKET, type UplinkAnswer, type UplinkRequest } from '../../wire/egress.ts'

/** One connection to the outside, which the gateway can stop dead and start again without losing a byte. */
export class Uplink extends Duplex {
  #held: (() => void) | undefined
  #wantsData = false

  private constructor(
    private readonly socket: Socket,
    private readonly mayFlow: () => boolean,
  ) {
    super({ allowHalfOpen: true })
    socket.on('data', (bytes) => {
      this.#wantsData = this.push(bytes)
      if (!this.#wantsData || !mayFlow()) socket.pause()
    })
    socket.on('end', () => this.push(null))
    socket.on('error', (error) => this.destroy(error))
  }

  /** Asks the worker, which refuses the ranges that are closed to every sandbox. */
  static async dial(request: UplinkRequest, mayFlow: () => boolean): Promise<Uplink> {
    const socket = connect({ path: `/${UPLINK_SOCKET}`, allowHalfOpen: true }).on('error', () => {})
    socket.write(`${JSON.stringify(request)}\n`)
    const line = await readLine(socket, MINUTE)
    const { refused, failed }: UplinkAnswer = line
      ? JSON.parse(line.toString())
      : { failed: 'the worker did not answer' }
    if (!refused && !failed) return new Uplink(socket, mayFlow)
    socket.destroy()
    throw refused ? new BerthError('permission_denied', refused) : new BerthError('bad_gateway', failed ?? '')
  }

  /** Call it when `mayFlow` has turned true. */
  carryOn(): void {
    const held = this.#held
    this.#held = undefined
    held?.()
    if (this.#wantsData) this.socket.resume()
  }

  override _read(): void {
    this.#wantsData = true
    if (this.mayFlow()) this.socket.resume()
  }

  override _write(bytes: Buffer, _encoding: string, done: (error?: Error | null) => void): void {
    this.#whenFlowing(() => this.socket.write(bytes, done))
  }

  override _final(done: () => void): void {
    this.#whenFlowing(() => this.socket.end(done))
  }

  override _destroy(error: Error | null, done: (error: Error | null) => void): void {
    this.socket.destroy()
    done(error)
  }

  #whenFlowing(act: () => void): void {
    if (this.mayFlow()) act()
    else this.#held = () => this.#whenFlowing(act)
  }
}
