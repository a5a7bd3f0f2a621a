import type { Command } from 'commander'
import type { Answer } from '../../edge/berth/routes.ts'
import { report } from '../output.ts'
import { withProgress } from '../progress.ts'
import { sandboxId } from '../sandbox-ids.ts'
import { type Json, reportingCommand, sandboxArgument, withClient } from './define.ts'

const reportExecution = (options: Json, id: string, execution: Answer<'GET /sandboxes/{id}/execution'>) =>
  report(options, execution, `${id} is running on ${execution.worker}, as execution ${execution.generation}`)

export function addPlacementCommands(program: Command): void {
  reportingCommand(program, 'move', 'move a sandbox to another worker, keeping its connections', [
    'berth move k3f',
    'berth move k3f w2',
  ])
    .addArgument(sandboxArgument())
    .argument('[worker]', 'where to (default: any other)')
    .action(
      withClient(async (client, typed: string, worker: string | undefined, options: Json) => {
        const id = await sandboxId(client, typed)
        const moving = client.call('POST /sandboxes/{id}/move', { id, body: { worker } })
        await reportExecution(options, id, await withProgress(`Moving ${id}`, moving))
      }),
    )

  reportingCommand(program, 'recover', 'roll a lost or unreachable sandbox back, giving up all since its snapshot', [
    'berth recover k3f',
    'berth recover --snapshot nightly k3f',
  ])
    .addArgument(sandboxArgument())
    .option('--snapshot <name>', 'one of its snapshots (default: the one that it last resumed from)')
    .action(
      withClient(async (client, typed: string, options: Json & { snapshot?: string }) => {
        const id = await sandboxId(client, typed)
        const recovering = client.call('POST /sandboxes/{id}/recover', { id, body: { snapshot: options.snapshot } })
        await reportExecution(options, id, await withProgress(`Recovering ${id}`, recovering))
      }),
    )
}
