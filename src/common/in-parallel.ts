/** Runs `task` on each item, `width` at a time. After a failure it starts no more, and waits for those under way. */
export async function inParallel<T>(
  items: Iterable<T> | AsyncIterable<T>,
  width: number,
  task: (item: T) => Promise<unknown>,
): Promise<void> {
  const running = new Set<Promise<unknown>>()
  const failures: unknown[] = []
  try {
    for await (const item of items) {
      const run: Promise<unknown> = task(item)
        .catch((error) => failures.push(error))
        .finally(() => running.delete(run))
      if (running.add(run).size >= width) await Promise.race(running)
      if (failures.length > 0) break
    }
  } finally {
    await Promise.all(running)
  }
  if (failures.length > 0) throw failures[0]
}
