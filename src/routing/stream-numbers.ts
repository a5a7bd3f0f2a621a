/** Numbers an edge's streams, and knows for each sandbox the lowest that it might still ask to start. */
export class StreamNumbers {
  #next = 1
  /** Sets keep their order, so the first is the lowest. */
  readonly #unconfirmed = new Map<string, Set<number>>()

  take(sandbox: string): number {
    const numbers = this.#unconfirmed.get(sandbox) ?? new Set()
    this.#unconfirmed.set(sandbox, numbers.add(this.#next))
    return this.#next++
  }

  /** The agent has answered this stream, or its caller has given up. */
  settle(sandbox: string, number: number): void {
    const numbers = this.#unconfirmed.get(sandbox)
    if (numbers?.delete(number) && numbers.size === 0) this.#unconfirmed.delete(sandbox)
  }

  floor(sandbox: string): number {
    return this.#unconfirmed.get(sandbox)?.values().next().value ?? this.#next
  }
}
