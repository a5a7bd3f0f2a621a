import { existsSync, readdirSync } from 'node:fs'
import { join } from 'node:path'
import { BerthError } from '../common/errors.ts'
import { SECOND } from '../common/limits.ts'
import { removeGuestFolder } from '../worker/machine/guest-folder.ts'
import { DataFolder } from './data-folder.ts'
import { say } from './output.ts'
import { secret } from './secrets.ts'
import { provision } from './setup/provision.ts'
import { checkMachine, meet } from './setup/requirements.ts'
import { stopSignal } from './signals.ts'
import { startWorkerChild, type WorkerSetup } from './worker-child.ts'

interface Options extends WorkerSetup {
  control: string[]
  listen: string
  serviceAccountToken?: string
  statusListen?: string
  drainSeconds: number
}

function joiningSecrets({ serviceAccountToken }: Options) {
  if (!serviceAccountToken) return { joinToken: secret('BERTH_JOIN_TOKEN', "it must be the control plane's") }
  if (!existsSync(serviceAccountToken))
    throw new BerthError('invalid_argument', `there is no file ${serviceAccountToken}`)
  return { trustKey: secret('BERTH_TRUST_KEY', 'a pod recognises the control plane by it') }
}

/** Runs one worker that joins over mutual TLS. On a signal its sandboxes are moved or paused first. */
export async function runRemoteWorker(name: string, options: Options) {
  const secrets = joiningSecrets(options)
  await meet(await checkMachine(), say)
  const data = new DataFolder(options.dataDir)
  data.prepare()
  const provided = await provision(data, options, say)
  const stopped = stopSignal()
  const { control, listen, serviceAccountToken, statusListen } = options
  const membership = { control, listen, serviceAccountToken }
  const own = { ...provided, name, count: 1, membership, statusListen, drainMs: options.drainSeconds * SECOND }
  const worker = startWorkerChild(data, options, own, secrets)
  // It waits for the control plane for as long as that takes, and a signal must not.
  if (await Promise.race([worker.ready().then(() => true), stopped])) say(`Worker ${name} is running`)
  else return
  await stopped
  if ((await worker.stop('SIGTERM')) === 0) return
  const stranded = (fate: string) => new BerthError('unavailable', `some sandboxes could not be moved. ${fate}`)
  if (!serviceAccountToken) throw stranded('They stay frozen in memory until the next start')
  // They cannot outlive the container, and on cgroup v1 a frozen one would keep that from ever ending.
  const folder = data.executions(name)
  for (const generation of readdirSync(folder)) await removeGuestFolder(join(folder, generation))
  throw stranded('They end with the pod')
}
