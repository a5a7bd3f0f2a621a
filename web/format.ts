import { DAY, HOUR, KiB, MINUTE, SECOND } from '../src/common/limits.ts'
import type { Sandbox } from '../src/edge/berth/shapes.ts'

const BYTE_UNITS = ['B', 'KiB', 'MiB', 'GiB', 'TiB']

export function bytes(count: number): string {
  const power = Math.min(Math.floor(Math.log(Math.max(count, 1)) / Math.log(KiB)), BYTE_UNITS.length - 1)
  const scaled = count / KiB ** power
  return `${Number(scaled.toFixed(scaled < 10 ? 1 : 0))} ${BYTE_UNITS[power]}`
}

export function duration(ms: number): string {
  if (ms < SECOND) return `${Math.max(0, Math.round(ms))} ms`
  if (ms < MINUTE) return `${Math.floor(ms / SECOND)} s`
  if (ms < HOUR) return `${Math.floor(ms / MINUTE)} min`
  return ms < 2 * DAY ? `${Math.floor(ms / HOUR)} h` : `${Math.floor(ms / DAY)} days`
}

export function ago(time: string): string {
  const ms = Date.now() - Date.parse(time)
  return ms < MINUTE ? 'just now' : `${duration(ms)} ago`
}

const formatter = (options: Intl.DateTimeFormatOptions) => {
  const { format } = new Intl.DateTimeFormat(undefined, { hourCycle: 'h23', ...options })
  return (time: string | number) => format(new Date(time))
}
export const clockTime = formatter({ timeStyle: 'medium' })
export const exactTime = formatter({ hour: '2-digit', minute: '2-digit', second: '2-digit', fractionalSecondDigits: 3 })
export const dateAndTime = formatter({ dateStyle: 'medium', timeStyle: 'short' })

export const counted = (count: number, one: string, many = `${one}s`) =>
  `${count.toLocaleString()} ${count === 1 ? one : many}`

/** Berth's messages are clauses. */
export const sentence = (clause: string) => clause.replace(/^./, (first) => first.toUpperCase()).replace(/\.?$/, '.')

export const nameOf = ({ metadata, id }: Sandbox) => metadata.name || id
export const runtimeName = (runtime: string) => ({ gvisor: 'gVisor', firecracker: 'Firecracker' })[runtime] ?? runtime
