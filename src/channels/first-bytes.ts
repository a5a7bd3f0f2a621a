import type { Duplex } from 'node:stream'

/**
 * Reads a connection until `parse` makes something of its first bytes, and puts back those that `parse` leaves.
 * Gives undefined, with every byte put back, if the peer exceeds `maxBytes` or says too little within `ms`.
 * If it ends first, nothing can be put back.
 */
export function readOpening<T>(
  socket: Duplex,
  { maxBytes, ms }: { maxBytes: number; ms: number },
  parse: (bytes: Buffer) => { value: T; used: number } | undefined,
): Promise<T | undefined> {
  return new Promise((resolve) => {
    let bytes: Buffer = Buffer.alloc(0)
    const finish = (found?: { value: T; used: number }) => {
      clearTimeout(timer)
      socket.pause().off('data', onData).off('end', giveUp).off('close', giveUp)
      const rest = bytes.subarray(found?.used ?? 0)
      if (rest.length > 0 && !socket.readableEnded) socket.unshift(rest)
      resolve(found?.value)
    }
    const giveUp = () => finish()
    const onData = (chunk: Buffer) => {
      bytes = Buffer.concat([bytes, chunk])
      const found = parse(bytes)
      if (found || bytes.length > maxBytes) finish(found)
    }
    const timer = setTimeout(giveUp, socket.readable ? ms : 0)
    socket.on('data', onData).on('end', giveUp).on('close', giveUp).resume()
  })
}

export const readLine = (socket: Duplex, ms: number) =>
  readOpening(socket, { maxBytes: 4096, ms }, (bytes) => {
    const end = bytes.indexOf('\n')
    return end < 0 ? undefined : { value: bytes.subarray(0, end), used: end + 1 }
  })
