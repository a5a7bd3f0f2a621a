export const RUNS = 5
export const LARGE_MIB = 256
export const CONNECTIONS = 32
const REQUESTS_EACH = 400

export interface Row {
  measure: string
  unit: string
  median: number
  least: number
  most: number
  runs: number
}

export function summarize(measure: string, unit: string, samples: number[]): Row {
  const sorted = samples.toSorted((a, b) => a - b)
  return {
    measure,
    unit,
    median: sorted[sorted.length >> 1],
    least: sorted[0],
    most: sorted.at(-1),
    runs: sorted.length,
  }
}

export async function elapsed(work: () => Promise<unknown>): Promise<number> {
  const start = performance.now()
  await work()
  return performance.now() - start
}

export async function repeat(runs: number, sample: () => Promise<number>): Promise<number[]> {
  const samples: number[] = []
  while (samples.length < runs) samples.push(await sample())
  return samples
}

export const timed = async (measure: string, runs: number, work: () => Promise<unknown>) =>
  summarize(measure, 'ms', await repeat(runs, () => elapsed(work)))

export async function requestRate(measure: string, request: () => Promise<unknown>): Promise<Row> {
  const connection = () => repeat(REQUESTS_EACH, () => elapsed(request))
  const burst = () => elapsed(() => Promise.all(Array.from({ length: CONNECTIONS }, connection)))
  return summarize(
    measure,
    '/s',
    await repeat(RUNS, async () => (CONNECTIONS * REQUESTS_EACH * 1000) / (await burst())),
  )
}

export const transferRate = async (measure: string, transfer: () => Promise<unknown>) =>
  summarize(measure, 'MiB/s', await repeat(RUNS, async () => (LARGE_MIB * 1000) / (await elapsed(transfer))))

const figure = (value: number) => Number(value.toPrecision(3)).toLocaleString('en', { maximumFractionDigits: 3 })

export const HEADING = '| measure | median | range | runs |\n| --- | --- | --- | --- |'

export const formatRow = ({ measure, unit, median, least, most, runs }: Row) =>
  `| ${measure} | ${figure(median)} ${unit} | ${runs > 1 ? `${figure(least)} to ${figure(most)}` : ''} | ${runs} |`
