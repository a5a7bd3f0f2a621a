import { inParallel } from '../common/in-parallel.ts'
import { SandboxId } from '../identity/execution.ts'
import { type Blobs, NOTHING } from './blobs.ts'

const PAGE = 1000
const WIDTH = 16

const folderOf = (sandbox: SandboxId) => `generations/${sandbox}`

/**
 * The highest generation of each sandbox, kept apart from the database so that it outlasts a restored backup.
 * Each mark is a blob of its own, so none can overwrite a higher one.
 */
export class Generations {
  constructor(private readonly blobs: Blobs) {}

  /** Returns once the mark is durable. */
  async mark(sandbox: SandboxId, generation: number): Promise<void> {
    const [marks] = await Promise.all([
      this.#marks(sandbox),
      this.blobs.put(`${folderOf(sandbox)}/${generation}`, NOTHING),
    ])
    const lower = marks.filter((mark) => mark < generation)
    // One that stays does no harm, and goes with the next mark.
    await this.#remove(sandbox, lower).catch(() => {})
  }

  /** Zero if it has no mark. */
  async highest(sandbox: SandboxId): Promise<number> {
    return Math.max(0, ...(await this.#marks(sandbox)))
  }

  /** A page of the sandboxes that have marks, in order. The last page is empty. */
  async list(after: string): Promise<SandboxId[]> {
    const names = await this.blobs.list('generations', { after, limit: PAGE })
    return names.flatMap((name) => SandboxId.safeParse(name).data ?? [])
  }

  drop(sandboxes: SandboxId[]): Promise<void> {
    return inParallel(sandboxes, WIDTH, async (sandbox) => this.#remove(sandbox, await this.#marks(sandbox)))
  }

  async #marks(sandbox: SandboxId): Promise<number[]> {
    return (await this.blobs.list(folderOf(sandbox))).map(Number).filter(Number.isInteger)
  }

  #remove(sandbox: SandboxId, marks: number[]): Promise<void> {
    return inParallel(marks, WIDTH, (mark) => this.blobs.remove(`${folderOf(sandbox)}/${mark}`))
  }
}
