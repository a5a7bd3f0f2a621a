export type Cancel = () => void

/** Injected wherever time decides something, so that tests and the simulator can own it. */
export interface Clock {
  /** Milliseconds since 1970. */
  now(): number
  /** Milliseconds on a clock that never steps, counts suspend, and is shared by a machine's processes. */
  uptime(): number
  after(ms: number, run: () => void): Cancel
}

export const sleep = (clock: Clock, ms: number) => new Promise<void>((resolve) => clock.after(ms, resolve))

/** Repeats `run`, leaving `ms` between the end of one run and the start of the next. `run` must not fail. */
export function every(clock: Clock, ms: number, run: () => unknown): Cancel {
  let stopped = false
  const tick = async () => {
    await run()
    if (!stopped) cancel = clock.after(ms, tick)
  }
  let cancel = clock.after(ms, tick)
  return () => {
    stopped = true
    cancel()
  }
}

/** Stops waiting for `work` after `ms`. The work itself carries on. */
export function within<T>(clock: Clock, ms: number, work: Promise<T>, expired: () => Error): Promise<T> {
  return new Promise((resolve, reject) => {
    const cancel = clock.after(ms, () => reject(expired()))
    work.then(resolve, reject).finally(cancel)
  })
}

/** The pause before try number `attempt`, counted from zero. */
export const backoff = (attempt: number) => Math.min(5 * 2 ** attempt, 500)
