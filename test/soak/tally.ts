import { messageOf } from '../../src/common/errors.ts'

export interface Plan {
  seed: number
  operations: number
  /** Of the operations: appends that must take effect exactly once. Commands are further such appends. */
  appends: number
  commands: number
  moves: number
  sandboxes: number
  /** Keep-alive connections to each sandbox. */
  connections: number
}

export const FULL_PLAN: Plan = {
  ...{ seed: 1, operations: 3_000_000, appends: 300_000, commands: 20_000 },
  ...{ moves: 1000, sandboxes: 4, connections: 16 },
}

const faults = {
  wrongExecution: 'answers from a wrong execution',
  staleUnrefused: 'stale routes not refused',
  repeated: 'effects repeated',
  missing: 'effects lost',
  bytes: 'bytes lost or altered',
  dropped: 'dropped connections',
} as const
type Fault = keyof typeof faults | 'errors'

const MAX_ERROR_PERCENT = 0.0001
const KEPT_EXAMPLES = 20

/** What a soak has done, and all that went wrong. */
export class Tally {
  readonly done = { reads: 0, appends: 0, commands: 0, moves: 0, staleRoutes: 0 }
  readonly faults: Record<Fault, number> = {
    ...{ wrongExecution: 0, staleUnrefused: 0, repeated: 0, missing: 0 },
    ...{ bytes: 0, dropped: 0, errors: 0 },
  }
  readonly examples: string[] = []

  get operations(): number {
    return this.done.reads + this.done.appends + this.done.commands
  }

  fault(kind: Fault, example: unknown, count = 1): void {
    this.faults[kind] += count
    if (this.examples.length < KEPT_EXAMPLES) this.examples.push(`${kind}: ${messageOf(example).slice(0, 300)}`)
  }

  compare(what: string, sent: Buffer, received: Buffer): void {
    if (sent.equals(received)) return
    const altered = sent.reduce((count, byte, at) => count + Number(byte !== received[at]), 0)
    const extra = Math.max(0, received.length - sent.length)
    this.fault('bytes', `${what}: sent ${sent.length} bytes, and ${received.length} came back`, altered + extra)
  }

  results(plan: Plan): { name: string; found: string; required: string; isMet: boolean }[] {
    const { done, operations } = this
    const atLeast = (name: string, found: number, least: number) => ({
      ...{ name, found: figure(found) },
      ...{ required: `at least ${figure(least)}`, isMet: found >= least },
    })
    const errorPercent = (100 * this.faults.errors) / Math.max(operations, 1)
    return [
      atLeast('operations', operations, plan.operations),
      atLeast('  not idempotent', done.appends + done.commands, plan.appends + plan.commands),
      atLeast('  commands', done.commands, plan.commands),
      atLeast('moves under upload, command, terminal and port', done.moves, plan.moves),
      atLeast('stale routes presented', done.staleRoutes, plan.moves),
      ...Object.entries(faults).map(([kind, name]) => {
        const found = this.faults[kind as Fault]
        return { name, found: figure(found), required: '0', isMet: found === 0 }
      }),
      {
        ...{ name: 'errors', found: `${figure(this.faults.errors)} (${errorPercent.toFixed(5)}%)` },
        ...{ required: `under ${MAX_ERROR_PERCENT}%`, isMet: errorPercent < MAX_ERROR_PERCENT },
      },
    ]
  }
}

export const figure = (count: number) => count.toLocaleString('en-US')
