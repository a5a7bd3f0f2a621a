import { join } from 'node:path'
import { BerthError } from '../common/errors.ts'
import { SECOND } from '../common/limits.ts'
import { shellQuote } from '../common/shell.ts'
import { generateApiKey } from '../control/api-keys.ts'
import { tryLock } from '../linux/descriptors.ts'
import { type ControlSetup, controlSecrets, startControlChild } from './control-child.ts'
import { DataFolder } from './data-folder.ts'
import { DEFAULT_DATA_FOLDER } from './env-file.ts'
import { hint, say } from './output.ts'
import { stageDashboard } from './setup/dashboard.ts'
import { provision } from './setup/provision.ts'
import { checkMachine, meet } from './setup/requirements.ts'
import { stopSignal } from './signals.ts'
import { startWorkerChild, type WorkerSetup } from './worker-child.ts'

interface UpOptions extends ControlSetup, WorkerSetup {
  workers: number
}

const DRAIN = 3 * SECOND
const SWEEP_EVERY = 2 * SECOND

/** Runs a control process and its workers until a signal comes, and then pauses every sandbox. */
export async function up(options: UpOptions): Promise<void> {
  const secrets = controlSecrets(options)
  await meet(await checkMachine(), say)
  const data = new DataFolder(options.dataDir)
  data.prepare()
  if (tryLock(join(data.run, 'lock')) === undefined) {
    throw new BerthError('unavailable', `Berth is already running on ${data.root}; stop it, or pass another --data-dir`)
  }
  const apiKey = (await data.readEnv())?.apiKey ?? generateApiKey()
  const { builds, runtimes } = await provision(data, options, say)
  const stopped = stopSignal()

  const count = options.workers
  const role = { name: 'edge', apiKey, drainMs: DRAIN, sweepMs: SWEEP_EVERY, pidFolder: data.run }
  const {
    child: control,
    cluster,
    url,
  } = await startControlChild(options, secrets, { ...role, local: { dataDir: data.root, workers: count } })
  await data.writeEnv(url, apiKey)

  const workers = Array.from({ length: count }, (_, index) =>
    startWorkerChild(data, options, { name: `w${index + 1}`, builds, runtimes, count, membership: { cluster } }),
  )
  await Promise.all(workers.map((worker) => worker.ready())).catch(async (error) => {
    // The next start must not find them still holding their locks and the port.
    await Promise.all([control, ...workers].map((child) => child.stop('hang up')))
    throw error
  })
  say(`Berth is serving at ${url.origin}. To point E2B's clients at it:\n  . ${shellQuote(data.envFile)}`)
  const folderFlag = data.root === DEFAULT_DATA_FOLDER ? '' : ` --data-dir ${shellQuote(data.root)}`
  hint(`If you are not root: eval "$(sudo berth env${folderFlag})". Then try \`berth run\` or \`berth dashboard\`.`)
  await stageDashboard(control)

  await Promise.race([stopped, control.gaveUp])
  say('Pausing sandboxes; they resume on access after the next start')
  const code = await control.stop('SIGTERM')
  await Promise.all(workers.map((worker) => worker.stop('hang up')))
  if (code !== 0) {
    throw new BerthError(
      'unavailable',
      'some sandboxes could not be paused. They stay frozen in memory until the next start',
    )
  }
}
