import { MiB } from '../../common/limits.ts'
import { warn } from '../output.ts'
import { Progress } from '../progress.ts'

/** What a copy has done so far. `bytes` counts its archive. */
export class Tally extends Progress {
  files = 0
  bytes = 0

  constructor() {
    super('Copying')
  }

  get summary(): string {
    return `${this.files} ${this.files === 1 ? 'file' : 'files'}, ${(this.bytes / MiB).toFixed(1)} MiB`
  }

  addFile(): void {
    this.files++
  }

  addBytes(count: number): void {
    this.bytes += count
    this.text = `Copying: ${this.summary}`
  }

  skip(path: string): void {
    warn(`skipped ${path}, which is no file, folder or link`)
  }
}
