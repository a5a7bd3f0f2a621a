import { expect } from 'bun:test'
import type { Sandbox } from 'e2b'

const START = `mkfifo ask answer && : >log
while read -r add; do echo $((count += add)); done <>ask 1<>answer 2>&- &`
const STEP = 'echo 1 >ask; read -r count <answer; echo "$count $(<log)"; echo -n "$count," >>log'

/** A count that a sandbox keeps twice, in a process's memory and in a file that is never synced. */
export class Witness {
  constructor(
    readonly sandbox: Sandbox,
    public count = 0,
  ) {}

  static async start(sandbox: Sandbox): Promise<Witness> {
    await sandbox.commands.run(START)
    return new Witness(sandbox)
  }

  /** Counts once more, and fails unless memory and disk both hold every earlier count exactly once. */
  async step(): Promise<void> {
    const earlier = Array.from({ length: this.count }, (_, index) => `${index + 1},`).join('')
    expect((await this.sandbox.commands.run(STEP)).stdout).toBe(`${++this.count} ${earlier}\n`)
  }
}
