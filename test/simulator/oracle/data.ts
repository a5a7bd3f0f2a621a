import { encodeFrame, FrameType } from '../../../src/wire/frame.ts'
import { type Opening, operations } from '../../../src/wire/operations.ts'
import type { Resident } from '../guest.ts'
import { type Answer, Memory } from '../memory.ts'
import type { World } from '../world.ts'

/** The rules for effects, bytes and acknowledged writes. */
export class DataRules {
  readonly #effects = new Set<string>()
  /** A rollback replaces a sandbox's set, which frees the answers that were then on their way too. */
  readonly #acknowledged = new Map<string, Set<string>>()

  constructor(private readonly world: World) {}

  effect({ name, isSavedForGood }: Resident, token: string, disk: string[]): void {
    this.world.note(`${name} runs ${token}`)
    this.world.check(!disk.includes(token) && !this.#effects.has(token), 'no effect is repeated', token)
    if (!isSavedForGood) this.#effects.add(token)
  }

  record(token: string, expected: number, received: number): void {
    this.world.check(received === expected, 'no byte is lost or repeated', `${token}: ${received} for ${expected}`)
  }

  rolledBack(sandbox: string): void {
    this.#acknowledged.delete(sandbox)
  }

  /** Called as an operation starts. Returns the judge of its answer. */
  expect(sandbox: string): (answer: Answer) => void {
    const acknowledged = this.#acknowledged.get(sandbox) ?? new Set()
    this.#acknowledged.set(sandbox, acknowledged)
    const required = [...acknowledged]
    return ({ sandbox: answerer, disk }) => {
      this.world.check(answerer === sandbox, 'only the selected execution answers', `${answerer} for ${sandbox}`)
      if (this.#acknowledged.get(sandbox) !== acknowledged) return
      const lost = required.find((token) => !disk.includes(token))
      this.world.check(!lost, 'no acknowledged write is lost', `${sandbox} lacks ${lost}`)
      for (const token of disk) acknowledged.add(token)
    }
  }

  /** The edge never sends an open to another history, so the agent's own check is tried here, on a copy. */
  async changedHistory({ memory, name }: Resident, previous: string): Promise<void> {
    await undefined
    const copy = await Memory.restore(memory.capture())
    const opening: Opening = {
      name: { edge: { name: 'stray', boot: 1 }, number: 1, attempt: 1, floor: 1, history: previous },
      args: { path: 'stray' },
    }
    copy.take(
      encodeFrame(FrameType.open, 999, { tag: operations.makeDirectory.code, payload: JSON.stringify(opening) }),
    )
    this.world.check(!copy.disk.includes('stray'), 'an open runs only in its own history', name)
  }
}
