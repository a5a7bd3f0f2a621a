/** Every metric, without its `berth_` prefix. No label takes its values from a tenant, a sandbox or a caller's text. */
export const instruments = {
  counters: {
    requests_total: { help: 'HTTP requests that have ended', labelNames: ['route', 'status'] },
    refusals_total: { help: 'Refusals that reached this edge', labelNames: ['verdict', 'reason'] },
    repairs_total: { help: 'Operations sent again, to a later execution, after a refusal', labelNames: [] },
    route_lookups_total: { help: 'Operations started, by whether their route was cached', labelNames: ['cache'] },
    verdicts_total: { help: "This worker's verdicts on streams", labelNames: ['verdict', 'reason'] },
    launches_total: {
      help: 'Guests that this worker gave to sandboxes, from its pool or cold',
      labelNames: ['source'],
    },
    suspensions_total: { help: 'Streams that this worker detached without a verdict', labelNames: [] },
  },
  histograms: {
    request_seconds: { help: 'From a request to the end of its answer', labelNames: ['route'] },
    repair_seconds: { help: 'From a refusal to the next attempt', labelNames: [] },
    worker_call_seconds: { help: "The control plane's calls, as served here", labelNames: ['call', 'outcome'] },
    lease_renewal_seconds: { help: "This worker's attempts to renew its lease", labelNames: ['outcome'] },
  },
  gauges: {
    workers: { help: "The cluster's workers", labelNames: ['state'] },
    slots: { help: 'Sandboxes on workers, and room for more on those that are ready', labelNames: ['state'] },
    open_operations: { help: 'Operations open at this edge', labelNames: [] },
    pooled_guests: { help: "Guests that are ready in this worker's pool", labelNames: [] },
    lease_remaining_seconds: { help: "What is left of this worker's lease", labelNames: [] },
  },
} as const

type Instruments = typeof instruments
type Labels<Instrument> = Instrument extends { labelNames: readonly (infer Name extends string)[] }
  ? Record<Name, string | number>
  : never
type Named<Kind extends keyof Instruments> = { [Name in keyof Instruments[Kind]]: Labels<Instruments[Kind][Name]> }

type Counters = Named<'counters'>
type Histograms = Named<'histograms'>
type Gauges = Named<'gauges'>
type Readings<Labels> = [labels: Labels, value: number][]

/** Where a process's measurements go. A part that is given none measures nothing. */
export interface Meter {
  count<Name extends keyof Counters>(name: Name, labels: Counters[Name]): void
  time<Name extends keyof Histograms>(name: Name, labels: Histograms[Name], ms: number): void
  /** `read` is called at each scrape. If it fails, that gauge is left out. */
  gauge<Name extends keyof Gauges>(name: Name, read: () => Promise<Readings<Gauges[Name]>>): void
  /** All of them, in Prometheus's text format. */
  text(): Promise<string>
}

export const METRICS_TYPE = 'text/plain; version=0.0.4; charset=utf-8'
