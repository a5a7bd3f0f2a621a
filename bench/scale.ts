import { randomInt } from 'node:crypto'
import { HOUR } from '../src/common/limits.ts'
import { useEmptyNetwork } from '../test/cluster/support/direct.ts'
import { installPostgres, Postgres } from '../test/cluster/support/postgres.ts'
import { inEmptyNetwork } from '../test/support/egress-lab.ts'
import { newDatabase } from '../test/support/postgres-client.ts'
import { elapsed, type Row, repeat, summarize } from './report.ts'
import { SimulatedFleet } from './simulated-fleet.ts'

// The real control plane on real PostgreSQL, at two sizes. It needs a network of its own, so this file runs itself in one.

const SIZES = [10_000, 100_000]
/** The sizes take turns, so that both meet the same noise. */
const [ROUNDS, EACH_ROUND] = [10, 30]

export async function* scale(): AsyncGenerator<Row> {
  await installPostgres()
  const lines = await inEmptyNetwork([process.execPath, import.meta.path], () => {})
  yield* JSON.parse(lines.at(-1))
}

const any = <T>(items: T[]) => items[randomInt(items.length)]

const MEASURES: Record<string, (fleet: SimulatedFleet) => Promise<number>> = {
  async 'placement: a create, with its three commits'(fleet) {
    let id: string
    const ms = await elapsed(async () => ({ id } = await fleet.create(HOUR)))
    await fleet.control.lifecycle.kill(id)
    return ms
  },
  "a worker's lease renewal": (fleet) => elapsed(() => any(fleet.workers).renew()),
  'a route look-up, with nothing cached': (fleet) => elapsed(() => fleet.ping(fleet.unusedCaller())),
}

async function measure(): Promise<Row[]> {
  await useEmptyNetwork()
  const postgres = await Postgres.start()
  try {
    const fleets: SimulatedFleet[] = []
    for (const size of SIZES) fleets.push(await SimulatedFleet.start(await newDatabase(postgres.urlOf()), size))
    const rows: Row[] = []
    for (const [name, sample] of Object.entries(MEASURES)) {
      const samples = fleets.map((): number[] => [])
      for (let round = 0; round < ROUNDS; round++) {
        for (const [at, fleet] of fleets.entries()) samples[at].push(...(await repeat(EACH_ROUND, () => sample(fleet))))
      }
      const [small, large] = SIZES.map((size, at) =>
        summarize(`${name}, at ${size.toLocaleString('en')} sandboxes`, 'ms', samples[at]),
      )
      rows.push(small, large, summarize('the larger over the smaller', 'times', [large.median / small.median]))
    }
    const fleet = fleets.at(-1)
    const caller = fleet.unusedCaller()
    await fleet.ping(caller)
    const before = fleet.queries
    rows.push(
      summarize('an operation on a cached route', 'ms', await repeat(1000, () => elapsed(() => fleet.ping(caller)))),
    )
    rows.push(summarize('database queries made by those', 'queries', [fleet.queries - before]))
    return rows
  } finally {
    await postgres.close()
  }
}

if (import.meta.main) {
  console.log(JSON.stringify(await measure()))
  process.exit(0)
}
