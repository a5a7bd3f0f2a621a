import { limits, MiB } from '../common/limits.ts'
import type { Database } from '../control/store/schema.ts'
import type { BuildParts } from './parts.ts'

const ROWS_PER_INSERT = 1000

interface LogEntry {
  at: number
  level: 'info' | 'warn' | 'error'
  message: string
  /** `base`, a step's number from 1, or `finalize`. */
  step: string
}

/** A build's output. It reaches the database in batches, in order. */
export class BuildLog {
  step = 'base'
  readonly #pending: { build: string; number: number; entry_json: string }[] = []
  #count = 0
  #bytes = 0
  #flushed: Promise<unknown> = Promise.resolve()

  constructor(
    private readonly parts: BuildParts,
    private readonly build: string,
  ) {}

  /** A line that a command printed. Past the limit these are dropped. */
  readonly output = (line: string): void => {
    if (this.#bytes > limits.buildLog) return
    this.note(line)
    if (this.#bytes > limits.buildLog) this.note(`output past ${limits.buildLog / MiB} MiB is not kept`, 'warn')
  }

  /** A step's title, which the operator sees too, but for its arguments. */
  announce(title: string): void {
    this.parts.log.info(
      { build: this.build },
      `building a template: ${title.replace(/(RUN|COPY|FROM|START|ENV|USER|WORKDIR) .*/s, '$1')}`,
    )
    this.note(title)
  }

  note(message: string, level: LogEntry['level'] = 'info'): void {
    const entry_json = JSON.stringify({
      at: this.parts.clock.now(),
      level,
      message,
      step: this.step,
    } satisfies LogEntry)
    this.#pending.push({ build: this.build, number: this.#count++, entry_json })
    this.#bytes += entry_json.length
  }

  /** What cannot be written now stays for the next time. */
  flush(): Promise<unknown> {
    const write = async () => {
      while (this.#pending.length > 0) {
        const rows = this.#pending.slice(0, ROWS_PER_INSERT)
        const insert = this.parts.control.db.insertInto('build_logs').values(rows)
        await insert.onConflict((conflict) => conflict.doNothing()).execute()
        this.#pending.splice(0, rows.length)
      }
    }
    this.#flushed = this.#flushed.then(write).catch(() => {})
    return this.#flushed
  }
}

export async function readLog(db: Database, build: string, offset: number, limit: number): Promise<LogEntry[]> {
  const query = db
    .selectFrom('build_logs')
    .select('entry_json')
    .where('build', '=', build)
    .where('number', '>=', offset)
  return (await query.orderBy('number').limit(limit).execute()).map(({ entry_json }) => JSON.parse(entry_json))
}

/** That of its last line. */
export async function currentStep(db: Database, build: string): Promise<LogEntry['step']> {
  const query = db.selectFrom('build_logs').select('entry_json').where('build', '=', build)
  const last = await query.orderBy('number', 'desc').limit(1).executeTakeFirst()
  return last ? JSON.parse(last.entry_json).step : 'base'
}
