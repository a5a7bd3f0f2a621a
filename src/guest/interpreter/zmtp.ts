import { once } from 'node:events'
import { connect } from 'node:net'

// As much of ZeroMQ's ZMTP 3.0 (RFC 23) as the client of one local peer needs: no security, and no reconnecting.

const [MORE, LONG, COMMAND] = [1, 2, 4]
const GREETING = Buffer.alloc(64)
GREETING.write('\xff\0\0\0\0\0\0\0\0\x7f\x03\0NULL', 'latin1')

/** A part is absent if the message had no room left for it. */
export type Message = (Buffer | undefined)[]

function frame(flags: number, body: Buffer): Buffer[] {
  if (body.length <= 0xff) return [Buffer.of(flags, body.length), body]
  const head = Buffer.alloc(9, flags | LONG)
  head.writeBigUInt64BE(BigInt(body.length), 1)
  return [head, body]
}

export const encodeMessage = (parts: Buffer[]): Buffer =>
  Buffer.concat(parts.flatMap((part, index) => frame(index < parts.length - 1 ? MORE : 0, part)))

export function handshake(socketType: string): Buffer {
  const ready = Buffer.from(`\x05READY\x0bSocket-Type\0\0\0${String.fromCharCode(socketType.length)}${socketType}`)
  return Buffer.concat([GREETING, ...frame(COMMAND, ready)])
}

/** Takes all that a peer sends, from its greeting on, in pieces of any size. */
export function messageParser(limit: number, onReady: () => void, onMessage: (message: Message) => void) {
  let input: Buffer = Buffer.alloc(0)

  function* read(length: number, into?: Buffer): Generator<void, void> {
    for (let at = 0; at < length; ) {
      while (input.length === 0) yield
      const piece = input.subarray(0, length - at)
      into?.set(piece, at)
      input = input.subarray(piece.length)
      at += piece.length
    }
  }

  function* parse(): Generator<void, never> {
    const head = Buffer.alloc(9)
    yield* read(GREETING.length)
    for (let [message, room]: [Message, number] = [[], limit]; ; ) {
      yield* read(2, head)
      const flags = head.readUInt8(0)
      if (flags & LONG) yield* read(7, head.subarray(2))
      const length = flags & LONG ? Number(head.readBigUInt64BE(1)) : head.readUInt8(1)
      const part = length <= room && !(flags & COMMAND) ? Buffer.allocUnsafe(length) : undefined
      yield* read(length, part)
      if (flags & COMMAND) {
        onReady()
        continue
      }
      room -= part?.length ?? 0
      message.push(part)
      if (flags & MORE) continue
      onMessage(message)
      ;[message, room] = [[], limit]
    }
  }

  const parser = parse()
  return (bytes: Buffer): void => {
    input = bytes
    parser.next()
  }
}

/** Gives the way to send, once the peer has answered. A subscriber gets every topic. */
export async function dialZmtp(
  path: string,
  socketType: 'DEALER' | 'SUB',
  { limit, onMessage }: { limit: number; onMessage: (message: Message) => void },
): Promise<(parts: Buffer[]) => void> {
  const socket = connect(path)
  socket
    .on('error', () => {})
    .on(
      'data',
      messageParser(limit, () => socket.emit('greeted'), onMessage),
    )
  socket.write(handshake(socketType))
  await once(socket, 'greeted')
  const send = (parts: Buffer[]) => void socket.write(encodeMessage(parts))
  if (socketType === 'SUB') send([Buffer.of(1)])
  return send
}
