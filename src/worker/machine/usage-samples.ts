import { limits, SECOND } from '../../common/limits.ts'
import type { Cgroup } from '../../linux/cgroup.ts'
import type { Sample } from '../../wire/cluster-calls.ts'
import { nextBeat } from './beat.ts'

const SAMPLE_EVERY = 5 * SECOND

/** What a guest has used lately. */
export class UsageSamples {
  readonly all: Sample[] = []
  #last: { at: number; cpu: number; use: Omit<Sample, 'at' | 'cpuPercent'> } | undefined
  #stopped = false

  constructor(
    private readonly cgroup: Cgroup,
    private readonly cpus: number,
    private readonly diskUsed: () => number,
  ) {}

  /** Takes the first at once. One can fail as the guest ends, or on a file that goes while it is looked at. */
  async run(): Promise<void> {
    for (; !this.#stopped; await nextBeat(SAMPLE_EVERY)) await Promise.try(() => this.#take()).catch(() => {})
  }

  stop(): void {
    this.#stopped = true
  }

  #take(): void {
    const [at, cpu, last] = [Date.now(), this.cgroup.cpuMilliseconds(), this.#last]
    const cpuPercent = last ? (100 * (cpu - last.cpu)) / Math.max(at - last.at, 100) / this.cpus : 0
    // A guest that has not run holds what it held.
    const use = cpu === last?.cpu ? last.use : this.#measure()
    this.#last = { at, cpu, use }
    if (this.all.push({ at, cpuPercent, ...use }) > limits.metricSamples) this.all.shift()
  }

  #measure() {
    const { held, cache } = this.cgroup.memory()
    return { memoryBytes: held, cacheBytes: cache, diskBytes: this.diskUsed() }
  }
}
