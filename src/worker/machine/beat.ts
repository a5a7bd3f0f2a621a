const beats = new Map<number, Promise<void>>()

/** The next multiple of `ms`. All who wait for it share one timer, so that many guests cost the worker one wake-up. */
export const nextBeat = (ms: number) =>
  beats.getOrInsertComputed(ms, async () => {
    // A timer can fire a little early, and the same beat must not come twice.
    await Bun.sleep(ms - (Date.now() % ms) + 2)
    beats.delete(ms)
  })
