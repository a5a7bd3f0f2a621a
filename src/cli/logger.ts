import { destination, pino } from 'pino'
import type { Log } from '../common/log.ts'

/** JSON lines on stderr. A stray rejection is logged and survived: it belongs to one request, not to all. */
export function startLogging(name: string): Log {
  const log = pino({ base: { name } }, destination({ fd: 2, sync: true }))
  process.on('unhandledRejection', (err) => log.error({ err }, 'unhandled rejection'))
  return log
}
