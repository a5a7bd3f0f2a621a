import { Socket } from 'node:net'
import type { Duplex } from 'node:stream'
import { TLSSocket } from 'node:tls'

/** With a reset where there is such a thing, so that the peer cannot take a cut for an orderly end. */
export function abort(socket: Duplex): void {
  const isTcp = socket instanceof Socket && !(socket instanceof TLSSocket) && socket.remotePort !== undefined
  if (isTcp && !socket.destroyed) socket.resetAndDestroy()
  else socket.destroy()
}

/** Joins two connections. Each direction can end alone, and a failure of either aborts both. */
export function splice(a: Duplex, b: Duplex): void {
  for (const [from, to] of [
    [a, b],
    [b, a],
  ] as const) {
    if (from.destroyed) abort(to)
    from.pipe(to)
    from.on('error', () => abort(to))
    from.on('close', () => (from.readableEnded ? to.end(() => to.destroy()) : abort(to)))
  }
}
