const AT_ONCE = 16

/** Keeps many saves at once from slowing each upload past its deadline. */
export class UploadQueue {
  readonly #waiting: PromiseWithResolvers<void>[] = []
  #running = 0

  /** Those in line fail with an upload that does, or an outage would be waited out once for each. */
  async run<T>(upload: () => Promise<T>): Promise<T> {
    if (this.#running < AT_ONCE) this.#running++
    else {
      const turn = Promise.withResolvers<void>()
      this.#waiting.push(turn)
      await turn.promise
    }
    try {
      return await upload()
    } catch (error) {
      for (const turn of this.#waiting.splice(0)) turn.reject(error)
      throw error
    } finally {
      const next = this.#waiting.shift()
      if (next) next.resolve()
      else this.#running--
    }
  }
}
