import { type Command, InvalidArgumentError, Option } from 'commander'
import type { BerthClient } from '../../client/client.ts'
import { hasCode } from '../../common/errors.ts'
import { HOUR, limits, SECOND } from '../../common/limits.ts'
import type { Sandbox } from '../../edge/berth/shapes.ts'
import { createSandbox, requestFor, type SandboxOptions, withSandboxOptions } from '../creation.ts'
import { mistake } from '../failure.ts'
import { type Columns, hint, mebibytes, print, printTable, relativeTime, report } from '../output.ts'
import { withProgress } from '../progress.ts'
import { sandboxId, sandboxIds } from '../sandbox-ids.ts'
import { between, duration, pairs } from '../values.ts'
import { envOption, type Json, reportingCommand, sandboxArgument, withClient } from './define.ts'

const LONGEST_METADATA = 60

type Lifetime = Json & { timeout: number }

function lifetime(text: string): number {
  if (duration(text) > limits.sandboxLifetime) throw new InvalidArgumentError('It must be 30d or less.')
  return duration(text)
}

const timeoutOption = () =>
  new Option('--timeout <duration>', 'how long it lives from now, up to 30d').argParser(lifetime).default(HOUR, '1h')

const describe = (client: BerthClient, id: string) => client.call('GET /sandboxes/{id}', { id })

function metadataCell({ metadata }: Sandbox): string {
  const text = Object.entries(metadata)
    .map((pair) => pair.join('='))
    .join(' ')
  return text.length > LONGEST_METADATA ? `${text.slice(0, LONGEST_METADATA - 1).toWellFormed()}…` : text
}

const COLUMNS: Columns<Sandbox> = {
  ID: ({ id }) => id,
  TEMPLATE: ({ template }) => template,
  STATE: ({ state }) => state,
  WORKER: ({ execution }) => execution?.worker,
  CPUS: ({ cpus }) => cpus,
  MEMORY: ({ memoryMiB }) => mebibytes(memoryMiB),
  STARTED: ({ startedAt }) => relativeTime(startedAt),
  TIMEOUT: ({ state, endsAt }) => (state === 'paused' ? undefined : relativeTime(endsAt)),
  METADATA: metadataCell,
}

/** Does the same to each sandbox, and names those for which it worked. One failure does not stop the others. */
async function toEach(
  client: BerthClient,
  typed: string[],
  options: Json,
  doing: string,
  work: (id: string) => Promise<unknown>,
) {
  const [done, failures]: [string[], unknown[]] = [[], []]
  for (const id of await sandboxIds(client, typed)) {
    await withProgress(`${doing} ${id}`, work(id)).then(
      () => done.push(id),
      (error) => failures.push(error),
    )
  }
  await report(options, options.json && (await Promise.all(done.map((id) => describe(client, id)))), ...done)
  if (failures.length > 0) throw failures[0]
}

export function addSandboxCommands(program: Command): void {
  const create = reportingCommand(program, 'create', 'create a sandbox, and print its ID', [
    'id=$(berth create)',
    'berth create -t code-interpreter-v1 --timeout 8h --on-timeout pause -m owner=ada',
  ])
  withSandboxOptions(create)
    .addOption(envOption())
    .addOption(timeoutOption())
    .addOption(new Option('--on-timeout <action>', 'what happens then').choices(['remove', 'pause']).default('remove'))
    .action(
      withClient(async (client, options: SandboxOptions & Lifetime & { onTimeout: string }) => {
        const life = { timeout: options.timeout / SECOND, autoPause: options.onTimeout === 'pause' }
        const sandbox = await describe(client, await createSandbox(client, { ...requestFor(options), ...life }))
        await report(options, sandbox, sandbox.id)
        const fate = `${life.autoPause ? 'paused' : 'removed'} ${relativeTime(sandbox.endsAt)}`
        hint(`It will be ${fate}. For a terminal in it: berth shell ${sandbox.id.slice(0, 6)}`)
      }),
    )

  reportingCommand(program, 'ls', 'list sandboxes, newest first', ['berth ls', 'berth rm $(berth ls -q -m owner=ada)'])
    .alias('ps')
    .option('-q, --quiet', 'print only their IDs')
    .option('-m, --metadata <key=value>', 'only those with this label (repeatable)', pairs())
    .action(
      withClient(async (client, options: Json & { quiet?: boolean; metadata?: Record<string, string> }) => {
        const wanted = Object.entries(options.metadata ?? {})
        const all = await Array.fromAsync(client.sandboxes())
        const found = all.filter(({ metadata }) => wanted.every(([key, value]) => metadata[key] === value))
        if (options.quiet) return print(found.map(({ id }) => id))
        await printTable(options, found, COLUMNS)
        if (all.length === 0) hint('There are none yet. `berth create` makes one.')
      }),
    )

  reportingCommand(program, 'rm', 'remove sandboxes, running or paused', [
    'berth rm k3f 9ax',
    'berth rm $(berth ls -q)',
  ])
    .addArgument(sandboxArgument('<sandbox...>'))
    .action(
      withClient((client, typed: string[], options: Json) =>
        toEach(client, typed, options, 'Removing', (id) => client.e2b('DELETE /sandboxes/{id}', { id })),
      ),
    )

  reportingCommand(program, 'pause', 'save sandboxes to disk, with their processes', ['berth pause k3f'])
    .addArgument(sandboxArgument('<sandbox...>'))
    .option('--no-memory', 'keep only the files, so that a resume boots afresh')
    .action(
      withClient((client, typed: string[], { memory, ...options }: Json & { memory: boolean }) =>
        toEach(client, typed, options, 'Pausing', (id) =>
          client
            .e2b('POST /sandboxes/{id}/pause', { id, body: { memory } })
            .catch((error) => (hasCode(error, 'already_exists') ? undefined : Promise.reject(error))),
        ),
      ),
    )

  reportingCommand(program, 'resume', 'resume paused sandboxes, or extend the life of running ones', [
    'berth resume k3f',
    'berth resume --timeout 8h k3f',
  ])
    .addArgument(sandboxArgument('<sandbox...>'))
    .addOption(timeoutOption())
    .action(
      withClient((client, typed: string[], options: Lifetime) =>
        toEach(client, typed, options, 'Resuming', (id) =>
          client.e2b('POST /sandboxes/{id}/connect', { id, body: { timeout: options.timeout / SECOND } }),
        ),
      ),
    )

  reportingCommand(program, 'fork', "copy a sandbox, memory and all, and print the copies' IDs", [
    'berth fork k3f',
    'berth fork --count 5 k3f',
  ])
    .addArgument(sandboxArgument())
    .option('-n, --count <count>', 'how many copies', between(1, limits.forks), 1)
    .addOption(timeoutOption())
    .action(
      withClient(async (client, typed: string, options: Lifetime & { count: number }) => {
        const [id, body] = [await sandboxId(client, typed), { count: options.count, timeout: options.timeout / SECOND }]
        const forks = await withProgress(`Forking ${id}`, client.e2b('POST /sandboxes/{id}/fork', { id, body }))
        const ids = forks.flatMap((fork) => ('sandbox' in fork ? fork.sandbox.sandboxID : []))
        await report(options, await Promise.all(ids.map((id) => describe(client, id))), ...ids)
        const failed = forks.find((fork) => 'error' in fork)
        if (failed) throw mistake(`only ${ids.length} of ${forks.length} copies were made: ${failed.error.message}`)
      }),
    )
}
