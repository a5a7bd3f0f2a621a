import { check, libc, O_CLOEXEC } from './libc.ts'

export const READABLE = 1
export const WRITABLE = 4

const [ADD, DELETE, MODIFY] = [1, 2, 3]
/** `struct epoll_event` is packed on x86-64: the mask, then eight bytes of ours. */
const EVENT_WORDS = 3
const BATCH = 64

export class Epoll {
  readonly #fd = check(libc.epoll_create1(O_CLOEXEC), 'epoll_create')
  readonly #events = new Uint32Array(BATCH * EVENT_WORDS)

  /** A mask of 0 takes the descriptor out of the set, as a hang-up is reported whatever the mask. */
  change(fd: number, from: number, to: number): void {
    if (from === to) return
    const action = from === 0 ? ADD : to === 0 ? DELETE : MODIFY
    check(libc.epoll_ctl(this.#fd, action, fd, Uint32Array.of(to, fd, 0)), 'epoll_ctl')
  }

  /** Blocks for up to `ms`, or for good if that is -1. Errors and hang-ups count as ready in both ways. Returns whether the time ran out. */
  wait(ms: number, ready: (fd: number, mask: number) => void): boolean {
    const count = libc.epoll_wait(this.#fd, this.#events, BATCH, ms)
    for (let at = 0; at < count * EVENT_WORDS; at += EVENT_WORDS) {
      const mask = this.#events[at] as number
      ready(this.#events[at + 1] as number, mask & ~(READABLE | WRITABLE) ? READABLE | WRITABLE : mask)
    }
    return count === 0
  }
}
