import { existsSync } from 'node:fs'
import { mkdir } from 'node:fs/promises'
import { BerthError, messageOf } from '../common/errors.ts'
import { generatePeerKey } from '../control/certificates.ts'
import { replaceFile } from '../storage/durable-files.ts'
import { DataFolder } from './data-folder.ts'
import { provision } from './setup/provision.ts'
import { checkMachine, meet } from './setup/requirements.ts'
import { say, stopSignal } from './shared.ts'
import { startWorkerChild, type WorkerSetup } from './worker-child.ts'

/** Makes a worker's key, and has the running server certify it. */
export async function enrol(name: string, { dataDir }: { dataDir: string }): Promise<void> {
  const data = new DataFolder(dataDir)
  const { url, apiKey = '' } = (await data.readEnv()) ?? {}
  if (!url) throw new BerthError('unavailable', `${data.envFile} names no server; run berth up first`)
  const { key, publicKey } = await generatePeerKey()
  const request = { method: 'POST', headers: { 'x-api-key': apiKey }, body: JSON.stringify({ publicKey }) }
  const response = await fetch(`${url}/berth/v1/workers/${name}/certificate`, request).catch((error) => {
    throw new BerthError('unavailable', `cannot reach Berth at ${url}: ${messageOf(error)}`)
  })
  const answer = (await response.json().catch(() => undefined)) as { message?: string } | undefined
  if (!response.ok || !answer) throw new BerthError('unavailable', answer?.message ?? `${url} is not Berth`)
  await mkdir(data.worker(name), { recursive: true, mode: 0o700 })
  await replaceFile(data.workerCredentials(name), JSON.stringify({ ...answer, key }))
  say(`Wrote ${data.workerCredentials(name)}`)
}

/** Runs one worker that joins over mutual TLS. On a signal its sandboxes are moved or paused first. */
export async function runRemoteWorker(name: string, options: WorkerSetup & { control: string; listen: string }) {
  await meet(await checkMachine(), say)
  const data = new DataFolder(options.dataDir)
  if (!existsSync(data.workerCredentials(name))) {
    throw new BerthError('unavailable', `worker ${name} has no certificate; run berth enrol ${name} first`)
  }
  data.prepare()
  const { builds, runtimes } = await provision(data, options, say)
  const stopped = stopSignal()
  const worker = startWorkerChild(data, options, {
    name,
    builds,
    runtimes,
    count: 1,
    network: { control: options.control, listen: options.listen },
  })
  await worker.ready()
  say(`Worker ${name} is running`)
  await stopped
  if ((await worker.stop('SIGTERM')) !== 0) {
    throw new BerthError(
      'unavailable',
      'some sandboxes could not be moved. They stay frozen in memory until the next start',
    )
  }
}
