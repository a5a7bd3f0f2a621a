import { Command, InvalidArgumentError } from 'commander'
import { messageOf } from '../../src/common/errors.ts'
import { SECOND } from '../../src/common/limits.ts'
import { Server } from '../support/server.ts'
import { soak } from './soak.ts'
import { FULL_PLAN, figure, type Plan, Tally } from './tally.ts'

function count(text: string): number {
  if (!/^[1-9]\d*$/.test(text)) throw new InvalidArgumentError('It must be a whole number above 0.')
  return Number(text)
}

const program = new Command('soak')
  .description('Moves real sandboxes under load, and checks every answer, effect and byte')
  .option('--seed <number>', 'decides the operations, their order and their bytes', count, FULL_PLAN.seed)
  .option('--operations <count>', 'in all', count, FULL_PLAN.operations)
  .option('--appends <count>', 'how many of them are appends (default: a tenth)', count)
  .option('--commands <count>', 'how many of them are commands (default: one in 150)', count)
  .option('--moves <count>', 'in all', count, FULL_PLAN.moves)
  .option('--sandboxes <count>', 'how many share the work', count, FULL_PLAN.sandboxes)
  .option('--connections <count>', 'to each sandbox', count, FULL_PLAN.connections)
  .parse()

const options = program.opts<Plan>()
const scaled = (full: number) => Math.ceil((full * options.operations) / FULL_PLAN.operations)
const plan = {
  ...options,
  appends: options.appends ?? scaled(FULL_PLAN.appends),
  commands: options.commands ?? scaled(FULL_PLAN.commands),
}
if (plan.appends + plan.commands > plan.operations) program.error('the appends and commands outnumber the operations')

console.log(`Soaking with seed ${plan.seed}. Starting Berth, which sets the machine up if need be`)
const server = await Server.start()
for (const signal of ['SIGINT', 'SIGTERM']) process.once(signal, () => server.close().finally(() => process.exit(1)))

const [tally, began] = [new Tally(), Date.now()]
const elapsed = () => `${Math.round((Date.now() - began) / SECOND)} s`
const progress = setInterval(() => {
  const faults = Object.values(tally.faults).reduce((sum, count) => sum + count)
  console.log(
    `${elapsed().padStart(7)}  ${figure(tally.operations)} operations, ${tally.done.moves} moves, ${faults} faults`,
  )
}, 10 * SECOND)

const failures: unknown[] = []
await soak(server, plan, tally).catch((error) => failures.push(error))
clearInterval(progress)
const took = elapsed()
await server.close().catch((error) => failures.push(error))

const results = tally.results(plan)
console.log()
for (const { name, found, required, isMet } of results) {
  console.log(`${name.padEnd(48)}${found.padStart(14)}   ${required.padEnd(20)}${isMet ? 'ok' : 'MISSED'}`)
}
for (const line of [...tally.examples, ...failures.map(messageOf)]) console.log(line)
const hasPassed = failures.length === 0 && results.every(({ isMet }) => isMet)
console.log(`\nThe soak ${hasPassed ? 'passed' : 'FAILED'} in ${took}, with seed ${plan.seed}`)
process.exit(hasPassed ? 0 : 1)
