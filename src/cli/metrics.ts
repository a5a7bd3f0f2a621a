import { Counter, Gauge, Histogram, Registry } from 'prom-client'
import { within } from '../common/clock.ts'
import { SECOND } from '../common/limits.ts'
import { instruments, type Meter } from '../common/meter.ts'
import { systemClock } from '../linux/clock.ts'

const BUCKETS = [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120]
/** A scrape matters most while the database is not answering, so it does not wait long for that. */
const READING_WAIT = 2 * SECOND

/** Calls `make` once for each name, when that is first used: a process exports only what it measures. */
function onDemand<Name, Made>(make: (name: Name) => Made): (name: Name) => Made {
  const made = new Map<Name, Made>()
  return (name) => made.get(name) ?? (made.set(name, make(name)).get(name) as Made)
}

/** One process's metrics. */
export function startMetrics(): Meter {
  const registry = new Registry()
  const registers = [registry]
  const counter = onDemand(
    (name: keyof typeof instruments.counters) =>
      new Counter<string>({ ...instruments.counters[name], name: `berth_${name}`, registers }),
  )
  const histogram = onDemand(
    (name: keyof typeof instruments.histograms) =>
      new Histogram<string>({ ...instruments.histograms[name], name: `berth_${name}`, buckets: BUCKETS, registers }),
  )
  measureProcess(registers)
  return {
    count: (name, labels) => counter(name).inc(labels),
    time: (name, labels, ms) => histogram(name).observe(labels, ms / SECOND),
    gauge(name, read) {
      new Gauge<string>({
        ...instruments.gauges[name],
        name: `berth_${name}`,
        registers,
        async collect() {
          const readings = await within(systemClock, READING_WAIT, read(), () => new Error('late')).catch(() => [])
          this.reset()
          for (const [labels, value] of readings) this.set(labels, value)
        },
      })
    },
    text: () => registry.metrics(),
  }
}

/** The client's default metrics keep a timer running, and most are about V8, which Bun does not use. */
function measureProcess(registers: Registry[]): void {
  new Gauge({ name: 'process_start_time_seconds', help: 'When it started', registers }).set(
    Math.round(performance.timeOrigin / SECOND),
  )
  new Gauge({
    name: 'process_resident_memory_bytes',
    help: 'Resident memory',
    registers,
    collect() {
      this.set(process.memoryUsage.rss())
    },
  })
  new Counter({
    name: 'process_cpu_seconds_total',
    help: 'User and system CPU time',
    registers,
    collect() {
      const { user, system } = process.cpuUsage()
      this.reset()
      this.inc((user + system) / 1e6)
    },
  })
}
