import { closeSync, constants, openSync } from 'node:fs'

/** A short path into a folder, as a Unix socket's may have only 108 bytes. It also outlives a loss of privilege. */
export class SocketFolder implements Disposable {
  readonly #fd: number

  constructor(folder: string) {
    this.#fd = openSync(folder, constants.O_RDONLY | constants.O_DIRECTORY)
  }

  pathOf(name: string): string {
    return `/proc/self/fd/${this.#fd}/${name}`
  }

  [Symbol.dispose](): void {
    closeSync(this.#fd)
  }
}
