import { describe, expect, test } from 'bun:test'
import { guards } from './guards.ts'
import { simulatorWith } from './mutant.ts'
import { type Run, type Scenario, simulate } from './scenarios.ts'

// BERTH_SIMULATE=storms:17 replays that run alone and prints its trace; storms:0-100000 tries all those seeds.

const SEEDS: Record<Scenario, number> = {
  moves: 150,
  handoffs: 200,
  outages: 350,
  redials: 100,
  delays: 100,
  stalls: 100,
  lapses: 300,
  timeouts: 100,
  storms: 1000,
  sweeps: 150,
  revocations: 50,
}
/** A search stops at the first find, which for most guards is among the first few seeds. */
const SEEDS_PER_GUARD = 500
const PATIENCE = 3_600_000

const report = (scenario: string, seed: number, { trace }: Run) =>
  `${trace.join('\n')}\nReplay this run with BERTH_SIMULATE=${scenario}:${seed}`

async function explore(scenario: Scenario, first: number, last: number): Promise<void> {
  for (let seed = first; seed <= last; seed++) {
    const run = await simulate(scenario, seed)
    if (first === last || run.violation) console.log(report(scenario, seed, run))
    expect(run.violation).toBeUndefined()
  }
}

function replay(request: string): void {
  const [, scenario = '', first, last = first] = /^(\w+):(\d+)(?:-(\d+))?$/.exec(request) ?? []
  if (!(scenario in SEEDS)) throw new Error(`BERTH_SIMULATE takes SCENARIO:SEED, with one of ${Object.keys(SEEDS)}`)
  test(`every rule holds in ${request}`, () => explore(scenario as Scenario, Number(first), Number(last)), PATIENCE)
}

function suite(): void {
  const scenarios = Object.keys(SEEDS) as Scenario[]

  test.each(scenarios)('every rule holds in %s', (scenario) => explore(scenario, 0, SEEDS[scenario] - 1), PATIENCE)

  test('a seed gives the same trace twice, also in a fresh copy of the code, and another seed does not', async () => {
    const copy = await simulatorWith([])
    for (const scenario of scenarios) {
      const { trace } = await simulate(scenario, 7)
      expect((await simulate(scenario, 8)).trace).not.toEqual(trace)
      expect((await simulate(scenario, 7)).trace).toEqual(trace)
      expect((await copy.simulate(scenario, 7)).trace).toEqual(trace)
    }
  })

  describe('a violation is found without', () => {
    for (const { name, edits, scenario, rules } of guards) {
      const search = async () => {
        const broken = await simulatorWith(edits)
        for (let seed = 0; seed < SEEDS_PER_GUARD; seed++) {
          const { violation } = await broken.simulate(scenario, seed)
          // The same seed must pass with the guard in place, or the find proves nothing about it.
          if (violation && rules.includes(violation.rule)) {
            return expect((await simulate(scenario, seed)).violation).toBeUndefined()
          }
        }
        throw new Error(`no run of ${scenario} broke any of these rules: ${rules.join('; ')}`)
      }
      test(name, search, PATIENCE)
    }
  })
}

if (process.env.BERTH_SIMULATE) replay(process.env.BERTH_SIMULATE)
else suite()
