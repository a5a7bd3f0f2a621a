import { closeSync } from 'node:fs'
import { totalmem } from 'node:os'
import { BerthError, hasCode } from '../common/errors.ts'
import { limits } from '../common/limits.ts'
import { FAILED, readOrFail, WOULD_BLOCK } from '../linux/descriptors.ts'
import { connectToLoopback, endSending, isConnected, resetOnClose } from '../linux/tcp.ts'
import { release } from '../wire/buffers.ts'
import type { Arguments } from '../wire/operations.ts'
import { ACKNOWLEDGE_EVERY, Kind, readToEnd, type Stream } from '../wire/stream.ts'
import { whileReadable, whileWritable } from './loop.ts'
import { scratch } from './scratch.ts'
import { Writer } from './writer.ts'

// The connection is made from inside, so it lives in the snapshot, and servers bound to localhost can be reached.

/** Connections whose clients are behind, the one that has waited longest first. Each holds megabytes of the guest's. */
const stalled = new Set<Stream>()
const MAX_STALLED = totalmem() / limits.memoryPerStalledConnection
const tooSlow = new BerthError('limit_reached', 'too many connections to this sandbox are not being read')

let connections = 0
/** The least that always earns an acknowledgement. */
const SMALLEST_WINDOW = ACKNOWLEDGE_EVERY

/** How much more a connection may read. Many share what a few would each have. */
function roomIn(stream: Stream): number {
  const window = Math.min(Math.max(limits.portWindows / connections, SMALLEST_WINDOW), limits.streamWindow)
  return Math.floor(window - limits.streamWindow - stream.backlog)
}

async function dial(port: number, stream: Stream): Promise<number> {
  for (const version of [4, 6] as const) {
    let fd: number
    try {
      fd = connectToLoopback(version, port)
    } catch (error) {
      if (hasCode(error, 'EMFILE')) throw error
      continue
    }
    await new Promise<void>((resolve) => {
      whileWritable(fd, resolve)
      stream.whenAborted(() => resolve())
    })
    whileWritable(fd, undefined)
    if (!stream.isAborted && isConnected(fd)) return fd
    closeSync(fd)
  }
  throw new BerthError('port_closed', `the sandbox is running, but its port is not open: nothing listens on ${port}`)
}

export async function joinPort({ port, protocol }: Arguments['joinPort'], stream: Stream): Promise<void> {
  const fd = await dial(port, stream)
  connections++
  const writer = new Writer(fd)
  const { promise: serverDone, resolve, reject } = Promise.withResolvers<void>()
  let [reading, callerDone] = [true, false]

  const wasReset = () => new BerthError('bad_gateway', `the server on port ${port} reset the connection`)
  const regulate = () => {
    whileReadable(fd, reading && roomIn(stream) > 0 ? read : undefined)
    stalled.delete(stream)
    if (reading && roomIn(stream) <= 0 && stalled.add(stream).size > MAX_STALLED)
      stalled.values().next().value?.abort(tooSlow)
  }
  const read = () => {
    const length = readOrFail(fd, scratch.subarray(0, Math.max(roomIn(stream), 4096)))
    if (length === WOULD_BLOCK) return
    if (length > 0) stream.write(Kind.bytes, scratch.subarray(0, length))
    else {
      reading = false
      if (length === FAILED) reject(wasReset())
      else {
        stream.send({})
        resolve()
      }
    }
    regulate()
  }
  stream.send({})
  stream.onCredit = regulate
  regulate()

  const forward = readToEnd(stream, async ({ payload }) => {
    if (stream.isAborted) return
    const isTaken = await new Promise((done) => writer.write(payload, done))
    release(payload)
    // What an HTTP server no longer takes is dropped, so that the answer it has already given still arrives.
    if (isTaken || protocol === 'http') return
    await serverDone
    throw wasReset()
  })
  const callerEnded = forward.then(() => {
    callerDone = true
    if (!stream.isAborted) endSending(fd)
  })
  stream.whenAborted((reason) => {
    if (!callerDone && reading) resetOnClose(fd)
    reading = false
    regulate()
    connections--
    writer.discard()
    closeSync(fd)
    reject(reason)
  })
  await Promise.all([serverDone, callerEnded])
}
