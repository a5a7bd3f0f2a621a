import { setTimeout as sleep } from 'node:timers/promises'
import type { Command } from 'commander'
import { explain } from '../../client/explain.ts'
import type { Event } from '../../edge/berth/shapes.ts'
import { print, report } from '../output.ts'
import { sandboxId } from '../sandbox-ids.ts'
import { type Json, reportingCommand, sandboxArgument, withClient } from './define.ts'

const POLL_MS = 500
const LONGEST_KIND = 'out_of_memory'.length

const inWords = (event: Event) => `${event.at}  ${event.kind.padEnd(LONGEST_KIND)}  ${explain(event)}`
const asJson = (event: Event) => JSON.stringify(event)

export function addEventsCommand(program: Command): void {
  reportingCommand(program, 'events', "show a sandbox's timeline: executions, refusals, repairs and egress", [
    'berth events k3f',
    'berth events --follow --json k3f | jq .kind',
  ])
    .addArgument(sandboxArgument())
    .option('-f, --follow', 'go on until the sandbox ends; with --json, an event to a line')
    .action(
      withClient(async (client, typed: string, options: Json & { follow?: boolean }) => {
        const id = await sandboxId(client, typed)
        // The timeline drops old events and counts repeated ones in place, so no position in it is stable.
        for (let seen = new Set<string>(); ; await sleep(POLL_MS)) {
          const events = await client.call('GET /sandboxes/{id}/events', { id })
          if (!options.follow) return report(options, events, ...events.map(inWords))
          await print(events.filter((event) => !seen.has(asJson(event))).map(options.json ? asJson : inWords))
          if (events.some(({ kind }) => kind === 'ended')) return
          seen = new Set(events.map(asJson))
        }
      }),
    )
}
