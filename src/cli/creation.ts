import { setTimeout as sleep } from 'node:timers/promises'
import type { Command } from 'commander'
import type { BerthClient } from '../client/client.ts'
import type { E2bRoutes } from '../client/e2b-routes.ts'
import { hasCode, messageOf } from '../common/errors.ts'
import { SECOND } from '../common/limits.ts'
import { buildUnderWay, type LogEntry, logText, readBuildLog } from './build-log.ts'
import { Exit } from './failure.ts'
import { signalCode, warn } from './output.ts'
import { Progress } from './progress.ts'
import { firstSignal } from './signals.ts'
import { pairs, sizes } from './values.ts'

/** A throwaway sandbox outlives a command line that was killed by this long at most. */
const THROWAWAY_SECONDS = 30
const RENEW_EVERY = 5 * SECOND
/** How long an interrupted program waits for the server, so as to leave no sandbox behind. */
const PATIENCE = 10 * SECOND
const ASK_AGAIN_MS = 250
const STEP_TITLE = /^(CACHED )?(\[\d+\/\d+\] |FROM |START |Packing the image)/

type Request = E2bRoutes['POST /sandboxes']['body']
type ShowLog = (entries: LogEntry[]) => unknown

export interface SandboxOptions {
  template: string
  env?: Record<string, string>
  metadata?: Record<string, string>
  cpus?: number
  memoryMib?: number
  diskMib?: number
  internet: boolean
}

export const withSize = (command: Command) =>
  command
    .option('--cpus <count>', 'its CPUs', sizes.cpus)
    .option('--memory-mib <size>', 'its memory', sizes.memory)
    .option('--disk-mib <size>', 'its writable disk', sizes.disk)

export const withSandboxOptions = (command: Command) =>
  withSize(command.option('-t, --template <name>', 'the template or snapshot to start from', 'base'))
    .option('-m, --metadata <key=value>', 'a label for it (repeatable)', pairs())
    .option('--no-internet', 'block all of its outbound traffic')

export const requestFor = (options: SandboxOptions): Request => ({
  templateID: options.template,
  envVars: options.env,
  metadata: options.metadata,
  cpuCount: options.cpus,
  memoryMB: options.memoryMib,
  diskSizeMB: options.diskMib,
  allow_internet_access: options.internet,
})

/** The server waits for a build only so long, and then asks to be called again. */
async function onceBuilt(client: BerthClient, body: Request) {
  for (; ; await sleep(ASK_AGAIN_MS)) {
    try {
      return await client.e2b('POST /sandboxes', { body })
    } catch (error) {
      if (!hasCode(error, 'being_built')) throw error
    }
  }
}

/** A template's first use can wait for its build. That is shown as progress, unless `showLog` takes it. */
export async function createSandbox(client: BerthClient, body: Request, showLog?: ShowLog): Promise<string> {
  using progress = new Progress('Creating a sandbox')
  const showSteps: ShowLog = (entries) => {
    for (const line of entries.map(logText)) {
      if (STEP_TITLE.test(line)) progress.keep(line)
      else progress.text = line
    }
  }
  const ended = new AbortController()
  const building = buildUnderWay(client, body.templateID, ended.signal)
  const shown = building.then((build) => {
    progress.keep(`Building ${body.templateID}, which only its first use waits for`)
    progress.text = 'Building'
    if (!showLog) return readBuildLog(client, build, showSteps, { signal: ended.signal })
    progress[Symbol.dispose]()
    return readBuildLog(client, build, showLog)
  })
  shown.catch(() => {})

  const created = onceBuilt(client, body)
  // The server makes no sandbox for a client that has left during a build.
  const interrupted = firstSignal().then(async (signal) => {
    await Promise.race([building.catch(() => {}), sleep(PATIENCE)])
    throw new Exit(signalCode(signal))
  })
  const isInterrupted = () => Promise.race([firstSignal(), undefined])
  try {
    const { sandboxID } = await Promise.race([created, interrupted])
    const signal = await isInterrupted()
    if (!signal) return sandboxID
    await remove(client, sandboxID)
    throw new Exit(signalCode(signal))
  } finally {
    ended.abort()
    // The log's last lines may be still to come.
    if (!(await isInterrupted())) await shown.catch(() => {})
  }
}

async function remove(client: BerthClient, id: string): Promise<void> {
  await client.e2b('DELETE /sandboxes/{id}', { id, signal: AbortSignal.timeout(PATIENCE) }).catch((error) => {
    if (!hasCode(error, 'not_found')) warn(`sandbox ${id} is left to expire: ${messageOf(error)}`)
  })
}

/** A sandbox that lives for as long as it is held, and expires soon if this process is killed. */
export async function throwawaySandbox(client: BerthClient, request: Request, showLog?: ShowLog) {
  const body = { timeout: THROWAWAY_SECONDS }
  const id = await createSandbox(client, { ...request, ...body }, showLog)
  // One renewal that fails is made up for by the next.
  const renew = () => client.e2b('POST /sandboxes/{id}/timeout', { id, body }).catch(() => {})
  const renewals = setInterval(renew, RENEW_EVERY)
  return {
    id,
    [Symbol.asyncDispose]() {
      clearInterval(renewals)
      return remove(client, id)
    },
  }
}
