import { type Handlers, StreamTable } from '../../src/guest/stream-table.ts'
import type { Frame } from '../../src/wire/frame.ts'
import { jsonIn, Kind, readToEnd, type Stream } from '../../src/wire/stream.ts'

/** All that can happen to a guest: a frame, one of its timers by number, or the loss of its bridge connection. */
type Input = Frame | number | 'reset'

/** What a guest answers to a read or a write. */
export interface Answer {
  sandbox: string
  disk: string[]
}

/** A stream on which each side sends `count` numbered records of `size` bytes. */
export interface Exchange {
  token: string
  count: number
  gapMs: number
  size: number
}

export interface Image {
  inputs: Input[]
  outputs: number
}

/** What lies outside a guest. A replay has none of it. */
interface Outside {
  send(frame: Frame): void
  setTimer(timer: number, ms: number): () => void
  effect(token: string, disk: string[]): void
  record(token: string, expected: number, received: number): void
  assumed(previousHistory: string | undefined): void
}

export function numbered(index: number, size: number): Buffer {
  const bytes = Buffer.alloc(size)
  bytes.writeUInt32LE(index)
  return bytes
}

/** More promise jobs than any one input leads to. */
const JOBS_PER_INPUT = 12

/**
 * A guest's memory: the agent's real stream table, and a disk that lists the effects that have run. It is a pure
 * function of its inputs, so a snapshot is the inputs so far, and a restore replays them into a new, separate copy.
 */
export class Memory {
  disk: string[] = []
  history: string | undefined
  killWatches = 0
  #sandbox = ''
  #outside: Outside | undefined
  readonly #image: Image = { inputs: [], outputs: 0 }
  readonly #timers = new Map<number, { ms: number; run(): void; cancel?(): void }>()
  #lastTimer = 0
  readonly #table: StreamTable

  constructor() {
    const send = (frame: Frame) => {
      this.#image.outputs++
      this.#outside?.send(frame)
    }
    this.#table = new StreamTable({ send }, { after: (ms, run) => this.#after(ms, run) }, this.#handlers() as Handlers)
  }

  static async restore({ inputs, outputs }: Image): Promise<Memory> {
    const memory = new Memory()
    for (const input of inputs) {
      memory.take(input)
      for (let job = 0; job < JOBS_PER_INPUT; job++) await undefined
    }
    if (memory.#image.outputs !== outputs) throw new Error('the replay of a guest went differently')
    return memory
  }

  capture(): Image {
    return { ...this.#image, inputs: [...this.#image.inputs] }
  }

  run(outside: Outside): void {
    this.#outside = outside
    for (const [number, timer] of this.#timers) timer.cancel = outside.setTimer(number, timer.ms)
  }

  take(input: Input): void {
    this.#image.inputs.push(input)
    if (input === 'reset') this.#table.detachAll()
    else if (typeof input !== 'number') this.#table.receive(input)
    else {
      this.#timers.get(input)?.run()
      this.#timers.delete(input)
    }
  }

  #after(ms: number, run: () => void) {
    const number = ++this.#lastTimer
    this.#timers.set(number, { ms, run, cancel: this.#outside?.setTimer(number, ms) })
    return () => {
      this.#timers.get(number)?.cancel?.()
      this.#timers.delete(number)
    }
  }

  #handlers(): Partial<Handlers> {
    const answer = (): Answer => ({ sandbox: this.#sandbox, disk: this.disk })
    return {
      boot: (_, stream) =>
        readToEnd(stream, (record) => {
          this.disk = jsonIn(record) as string[]
        }),
      assume: ({ history, env, keepStreams }) => {
        const previous = this.history
        this.#table.assume(history, keepStreams)
        this.history = history
        this.#sandbox = env.E2B_SANDBOX_ID ?? ''
        this.#outside?.assumed(previous)
      },
      hold() {},
      awaitMemoryKill: () => {
        this.killWatches++
        return new Promise(() => {})
      },
      exportDisk: () => this.disk,
      stat: answer,
      makeDirectory: ({ path }) => {
        this.#effect(path)
        return answer()
      },
      startProcess: ({ command }, stream) => this.#exchange(JSON.parse(command.cmd), stream).then(answer),
    }
  }

  #effect(token: string): void {
    this.#outside?.effect(token, this.disk)
    this.disk.push(token)
  }

  async #exchange({ token, count, gapMs, size }: Exchange, stream: Stream): Promise<void> {
    this.#effect(token)
    const written = Promise.withResolvers<void>()
    const write = (index: number) => {
      if (index === count || stream.isAborted) return written.resolve()
      stream.write(Kind.bytes, numbered(index, size))
      this.#after(gapMs, () => write(index + 1))
    }
    write(0)
    let expected = 0
    await readToEnd(stream, ({ payload }) => {
      this.#outside?.record(token, expected, payload.readUInt32LE())
      expected++
    })
    this.#outside?.record(token, expected, count)
    await written.promise
  }
}
