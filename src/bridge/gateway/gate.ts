/** Shut behind a fence, and once the lease has lapsed. What meets it waits, so a short stop fails nothing. */
export class Gate {
  #change = Promise.withResolvers<void>()

  constructor(private readonly isOpen: () => boolean) {}

  readonly opened = async (): Promise<void> => {
    while (!this.isOpen()) await this.#change.promise
  }

  /** Call it when `isOpen` may have turned true. */
  recheck(): void {
    this.#change.resolve()
    this.#change = Promise.withResolvers()
  }
}
