import { constants } from 'node:os'
import { styleText } from 'node:util'
import { hasCode } from '../common/errors.ts'
import { Exit } from './failure.ts'
import { UNITS } from './values.ts'

/** A shell's exit code for a process that this signal ended. */
export const signalCode = (signal: NodeJS.Signals | number) =>
  128 + (typeof signal === 'number' ? signal : constants.signals[signal])

const CONTROLS = /[\p{Cc}\p{Bidi_Control}\p{Zl}\p{Zp}]/gu
const escaped = (character: string) => `\\u${character.charCodeAt(0).toString(16).padStart(4, '0')}`

/** Text that someone else chose, as one line that a terminal will only show. */
export const inert = (text: string) => text.replaceAll(CONTROLS, escaped)

/** Settles once the bytes have left. If the reader has gone, the program ends as SIGPIPE would end it. */
export function write(stream: NodeJS.WriteStream, data: string | Uint8Array): Promise<void> {
  if (stream.listenerCount('error') === 0) stream.on('error', () => {})
  return new Promise((resolve, reject) => {
    stream.write(data, (error) => {
      if (error) reject(hasCode(error, 'EPIPE', 'ECONNRESET') ? new Exit(signalCode('SIGPIPE')) : error)
      else resolve()
    })
  })
}

/** What a server command tells its operator. */
export const say = (line: string) => console.log(line)

export const print = (lines: string[]) => write(process.stdout, lines.map((line) => `${inert(line)}\n`).join(''))

/** The escapes that `inert` adds are JSON's own. */
const printJson = (value: unknown) => print(JSON.stringify(value, null, 2).split('\n'))

/** JSON for programs, or these lines for people. */
export const report = ({ json }: { json?: boolean }, value: unknown, ...lines: string[]) =>
  json ? printJson(value) : print(lines)

export const warn = (message: string) =>
  void write(process.stderr, `berth: ${message.split('\n').map(inert).join('\n')}\n`).catch(() => {})

/** For a person, so only on a terminal. */
export function hint(line: string): void {
  if (process.stderr.isTTY) process.stderr.write(`${styleText('dim', inert(line), { stream: process.stderr })}\n`)
}

export type Columns<Row> = Record<string, (row: Row) => string | number | null | undefined>

export async function printTable<Row>(options: { json?: boolean }, rows: Row[], columns: Columns<Row>) {
  if (options.json) return printJson(rows)
  const cellsOf = (row: Row) => Object.values(columns).map((cell) => inert(String(cell(row) ?? '')) || '-')
  const cells = [Object.keys(columns), ...rows.map(cellsOf)]
  const widths = Object.keys(columns).map((_, at) =>
    cells.reduce((most, row) => Math.max(most, Bun.stringWidth(row[at] ?? '')), 0),
  )
  const padded = (cell: string, at: number) => cell + ' '.repeat((widths[at] ?? 0) - Bun.stringWidth(cell))
  const [head = '', ...body] = cells.map((row) => row.map(padded).join('  ').trimEnd())
  await write(process.stdout, `${[process.stdout.isTTY ? styleText('bold', head) : head, ...body].join('\n')}\n`)
}

/** Like `5m ago` or `in 2h`. */
export function relativeTime(time: string): string {
  const ahead = Date.parse(time) - Date.now()
  const [unit, size] = Object.entries(UNITS).findLast(([, size]) => Math.abs(ahead) >= 2 * size) ?? ['s', UNITS.s]
  const span = `${Math.round(Math.abs(ahead) / size)}${unit}`
  return ahead > 0 ? `in ${span}` : `${span} ago`
}

export const mebibytes = (count: number) => (count % 1024 === 0 ? `${count / 1024} GiB` : `${count} MiB`)
