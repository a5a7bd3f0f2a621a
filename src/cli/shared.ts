import { totalmem } from 'node:os'
import { MiB } from '../common/limits.ts'

/** The options of any command that runs workers. */
export interface WorkerSetup {
  dataDir: string
  cacheDir: string
  runsc?: string
  slots?: number
}

/** Sandboxes mostly idle far below their limits, so capacity goes by what one typically uses. */
const TYPICAL_SANDBOX = 96 * MiB
export const MAX_SLOTS = 10_000

export const machineSlots = () => Math.min(Math.ceil(totalmem() / TYPICAL_SANDBOX), MAX_SLOTS)

export const say = (line: string) => console.log(line)

/** Later signals are absorbed: npm forwards the Ctrl-C that the terminal has already sent. */
export const stopSignal = () =>
  new Promise<void>((resolve) => {
    for (const name of ['SIGINT', 'SIGTERM', 'SIGHUP']) process.on(name, () => resolve())
  })
