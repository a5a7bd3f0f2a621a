export const RUNS = 5
export const LARGE_MIB = 256

interface Spread {
  median: number
  least: number
  most: number
}

export interface Row extends Spread {
  measure: string
  unit: string
  runs: number
  /** The same measure of a peer or a floor, taken in turns with Berth's. */
  beside?: Record<string, Spread>
}

export const median = (samples: number[]) => samples.toSorted((a, b) => a - b)[samples.length >> 1]

const spreadOf = (samples: number[]) => ({
  median: median(samples),
  least: Math.min(...samples),
  most: Math.max(...samples),
})

export function summarize(measure: string, unit: string, samples: number[], others?: Record<string, number[]>): Row {
  const beside = others && Object.fromEntries(Object.entries(others).map(([name, each]) => [name, spreadOf(each)]))
  return { measure, unit, ...spreadOf(samples), runs: samples.length, beside }
}

export async function elapsed(work: () => Promise<unknown>): Promise<number> {
  const start = performance.now()
  await work()
  return performance.now() - start
}

export async function repeat<T>(runs: number, sample: () => Promise<T>): Promise<T[]> {
  const samples: T[] = []
  while (samples.length < runs) samples.push(await sample())
  return samples
}

export const timed = async (measure: string, runs: number, work: () => Promise<unknown>) =>
  summarize(measure, 'ms', await repeat(runs, () => elapsed(work)))

/** Samples each subject in turn, Berth first, and gives a row for each figure that a sample holds. */
export async function* inTurns<Subject extends { name: string }, Figure extends string>(
  subjects: Subject[],
  sample: (subject: Subject) => Promise<Record<NoInfer<Figure>, number>>,
  figures: Record<Figure, [measure: string, unit: string]>,
): AsyncGenerator<Row> {
  const samples = subjects.map(() => [])
  for (let run = 0; run < RUNS; run++)
    for (const [at, subject] of subjects.entries()) samples[at].push(await sample(subject))
  for (const [figure, [measure, unit]] of Object.entries<[string, string]>(figures)) {
    const [own, ...others] = samples.map((taken) => taken.map((sample) => sample[figure]))
    yield summarize(measure, unit, own, Object.fromEntries(others.map((each, at) => [subjects[at + 1].name, each])))
  }
}

const figure = (value: number) => Number(value.toPrecision(3)).toLocaleString('en', { maximumFractionDigits: 3 })
const range = ({ least, most }: Spread) => (least === most ? '' : ` (${figure(least)} to ${figure(most)})`)

export const HEADING =
  '| measure | median (range) | runs | beside it | Berth over that |\n| --- | --- | --- | --- | --- |'

export function formatRow(row: Row): string {
  const others = Object.entries(row.beside ?? {})
  const beside = others.map(([name, other]) => `${name}: ${figure(other.median)}${range(other)}`)
  const ratios = others.map(([, other]) => figure(row.median / other.median))
  const cells = [row.measure, `${figure(row.median)} ${row.unit}${range(row)}`, row.runs]
  return `| ${[...cells, beside.join('; '), ratios.join('; ')].join(' | ')} |`
}
