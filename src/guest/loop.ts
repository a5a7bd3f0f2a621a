import { drainMicrotasks } from 'bun:jsc'
import type { Cancel } from '../common/clock.ts'
import { SECOND } from '../common/limits.ts'
import { Epoll, READABLE, WRITABLE } from '../linux/epoll.ts'
import { turn } from './turn.ts'

// The agent's event loop. Bun's own cannot wait on a bare descriptor, wakes while idle, and counts time spent
// frozen or in a snapshot. This one replaces it, so the agent uses no Bun timers and no asynchronous I/O.

type Ready = (() => void) | undefined

const epoll = new Epoll()
const waiting = new Map<number, { mask: number; read?: Ready; write?: Ready }>()

function want(fd: number, direction: 'read' | 'write', ready: Ready): void {
  const entry = waiting.get(fd) ?? { mask: 0 }
  entry[direction] = ready
  const mask = (entry.read ? READABLE : 0) | (entry.write ? WRITABLE : 0)
  epoll.change(fd, entry.mask, mask)
  entry.mask = mask
  if (mask) waiting.set(fd, entry)
  else waiting.delete(fd)
}

/** Calls `ready` for as long as the descriptor is readable. Undefined stops that, and must precede a close. */
export const whileReadable = (fd: number, ready: Ready) => want(fd, 'read', ready)
export const whileWritable = (fd: number, ready: Ready) => want(fd, 'write', ready)

function dispatch(fd: number, mask: number): void {
  if (mask & READABLE) waiting.get(fd)?.read?.()
  if (mask & WRITABLE) waiting.get(fd)?.write?.()
}

const LONGEST_WAIT = SECOND
const timers = new Set<{ due: number; run: () => void }>()
let earliest = Infinity
let running = 0
let lastSeen = performance.now()

/** Milliseconds that the guest has been running. A gap longer than any wait was a freeze or a pause. */
export function runningTime(): number {
  const now = performance.now()
  running += Math.min(now - lastSeen, LONGEST_WAIT * 1.5)
  lastSeen = now
  return running
}

export function after(ms: number, run: () => void): Cancel {
  const timer = { due: runningTime() + ms, run }
  timers.add(timer)
  earliest = Math.min(earliest, timer.due)
  return () => void timers.delete(timer)
}

function runTimers(): void {
  const now = runningTime()
  if (now < earliest) return
  earliest = Infinity
  for (const timer of [...timers]) {
    if (timer.due > now) earliest = Math.min(earliest, timer.due)
    else if (timers.delete(timer)) timer.run()
  }
}

const LONGEST_TURN = 5
let turnStarted = 0

/** Long jobs await this between steps, so that other streams get their turn. */
export function breathe(): Promise<void> | undefined {
  return performance.now() - turnStarted < LONGEST_TURN ? undefined : new Promise((resolve) => after(0, resolve))
}

/** Less than any checkpoint and restore take. */
const GAP = 20

/**
 * If the host's side of a descriptor stirs in mid-checkpoint, gVisor 20240729 can save it as reported when it was
 * not, and the restored guest would never hear of it again. So it is watched anew after any gap in time.
 */
function rewatch(fd: number): void {
  const mask = waiting.get(fd)?.mask ?? 0
  epoll.change(fd, mask, 0)
  epoll.change(fd, 0, mask)
}

/** What to do once there has been no event and no timer for a while. */
export interface Lull {
  isAwaited(): boolean
  /** Returns whether the guest is idle. */
  came(): boolean
}

const [SHORTEST_LULL, LONGEST_LULL] = [200, 10 * SECOND]

export function runLoop(hostFd: number | undefined, beforeWaiting: () => void, lull: Lull | undefined): never {
  // A lull lasts as long as the guest has worked in all. That leaves its runtime time to give back what the work used.
  let worked = 0
  for (let lastWait = 0, isInLull = false, isIdle = false; ; ) {
    beforeWaiting()
    const now = performance.now()
    if (hostFd !== undefined && now - lastWait > GAP) rewatch(hostFd)
    lastWait = now
    const awaitsLull: boolean = timers.size === 0 && !isInLull && Boolean(lull?.isAwaited())
    const untilLull = Math.ceil(Math.max(SHORTEST_LULL, Math.min(worked, LONGEST_LULL)))
    const untilTimer = () => Math.max(0, Math.min(Math.ceil(earliest - runningTime()), LONGEST_WAIT))
    turn.number = (turn.number ?? 0) + 1
    isInLull = epoll.wait(timers.size > 0 ? untilTimer() : awaitsLull ? untilLull : -1, dispatch) && awaitsLull
    turnStarted = performance.now()
    const wasIdle = isIdle
    isIdle = isInLull && Boolean(lull?.came())
    runTimers()
    drainMicrotasks()
    // A wait that outlasts its timeout was spent frozen.
    const waited = Math.min(turnStarted - now, awaitsLull ? untilLull : Infinity)
    if (!isIdle && !wasIdle) worked += waited + performance.now() - turnStarted
  }
}
