import type { Command } from 'commander'
import { printTable, report } from '../output.ts'
import { withProgress } from '../progress.ts'
import { examples, type Json, reportingCommand, withClient } from './define.ts'

export function addWorkerCommands(program: Command): void {
  const workers = program
    .command('workers')
    .description('list and drain workers')
    .addHelpText('after', examples(['berth workers ls', 'berth workers drain w1']))

  reportingCommand(workers, 'ls', 'list the workers', ['berth workers ls']).action(
    withClient(async (client, options: Json) =>
      printTable(options, await client.call('GET /workers'), {
        ID: ({ id }) => id,
        STATE: ({ state }) => state,
        SANDBOXES: ({ sandboxes, slots }) => `${sandboxes}/${slots}`,
        RUNTIME: ({ runtime }) => runtime,
        SUBSTRATE: ({ substrate }) => substrate,
        ADDRESS: ({ address }) => address,
      }),
    ),
  )

  reportingCommand(workers, 'drain', 'move every sandbox off a worker, and place no more there', [
    'berth workers drain w1',
  ])
    .argument('<worker>', "a worker's ID")
    .action(
      withClient(async (client, id: string, options: Json) => {
        const worker = await withProgress(`Draining ${id}`, client.call('POST /workers/{id}/drain', { id }))
        await report(options, worker, `${id} is ${worker.state}, with ${worker.sandboxes} sandboxes left`)
      }),
    )

  reportingCommand(workers, 'undrain', 'let a worker take sandboxes again', ['berth workers undrain w1'])
    .argument('<worker>', "a worker's ID")
    .action(
      withClient(async (client, id: string, options: Json) => {
        const worker = await client.call('DELETE /workers/{id}/drain', { id })
        await report(options, worker, `${id} is ${worker.state}`)
      }),
    )
}
