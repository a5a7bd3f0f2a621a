import { destination, pino } from 'pino'
import type { Log } from '../common/log.ts'

export const LOG_LEVELS = ['error', 'warn', 'info', 'debug'] as const
export type LogLevel = (typeof LOG_LEVELS)[number]

/** An error's other properties can hold data: a database's quotes the row that it refused. */
function withoutData(error: unknown) {
  if (!(error instanceof Error)) return { type: typeof error }
  return {
    type: error.name,
    code: 'code' in error ? error.code : undefined,
    message: error.message,
    stack: error.stack,
  }
}

/** JSON lines on stderr. A stray rejection is logged and survived: it belongs to one request, not to all. */
export function startLogging(name: string, level: LogLevel = 'info'): Log {
  const log = pino({ base: { name }, level, serializers: { err: withoutData } }, destination({ fd: 2, sync: true }))
  process.on('unhandledRejection', (err) => log.error({ err }, 'unhandled rejection'))
  return log
}
