import { BerthError } from '../common/errors.ts'
import { MINUTE, SECOND } from '../common/limits.ts'
import { type ControlSetup, controlSecrets, startControlChild } from './control-child.ts'
import { API_KEY } from './env-file.ts'
import { say } from './output.ts'
import { databaseUrl, secret, variable } from './secrets.ts'
import { stageDashboard } from './setup/dashboard.ts'
import { stopSignal } from './signals.ts'

/** Runs one replica of the control plane. On a signal it lets requests finish, and sandboxes run on. */
export async function runControl(options: ControlSetup & { name: string; drainSeconds: number }): Promise<void> {
  databaseUrl('replicas keep their state in PostgreSQL')
  secret('BERTH_MASTER_KEY', 'it seals the keys in the database, and must be the same for every replica')
  const apiKey = variable('BERTH_OPERATOR_KEY', 'it is the first API key') ?? ''
  if (!API_KEY.test(apiKey))
    throw new BerthError('invalid_argument', 'BERTH_OPERATOR_KEY must be e2b_ and 40 hex digits')
  const stopped = stopSignal()
  const role = { name: options.name, apiKey, drainMs: options.drainSeconds * SECOND, sweepMs: MINUTE }
  const { child, url } = await startControlChild(options, controlSecrets(options), role)
  say(`Replica ${options.name} is serving at ${url.origin}`)
  await stageDashboard(child)
  await Promise.race([stopped, child.gaveUp])
  if ((await child.stop('SIGTERM')) !== 0) throw new BerthError('unavailable', `replica ${options.name} has stopped`)
}
