/** Runs the tasks that share a key one at a time, in order of arrival. */
export class KeyedQueue<Key> {
  readonly #tails = new Map<Key, Promise<unknown>>()

  run<T>(key: Key, task: () => Promise<T>): Promise<T> {
    const result = (this.#tails.get(key) ?? Promise.resolve()).then(task)
    const release = () => {
      if (this.#tails.get(key) === tail) this.#tails.delete(key)
    }
    const tail: Promise<unknown> = result.then(release, release)
    this.#tails.set(key, tail)
    return result
  }

  get isEmpty(): boolean {
    return this.#tails.size === 0
  }

  isBusy(key: Key): boolean {
    return this.#tails.has(key)
  }
}
