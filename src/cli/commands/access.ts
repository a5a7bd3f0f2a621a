import type { Command } from 'commander'
import { clientVariables, exportLines } from '../env-file.ts'
import { hint, report } from '../output.ts'
import { type Json, reportingCommand, withClient } from './define.ts'

export function addAccessCommands(program: Command): void {
  reportingCommand(program, 'env', "print the variables that point berth and E2B's clients at the server", [
    'eval "$(sudo berth env)"',
    'berth env --url https://berth.example.com --key-file acme.key > acme.env',
  ]).action(
    withClient(async ({ url, key }, options: Json) => {
      const variables = clientVariables(new URL(url), key)
      await report(options, variables, ...exportLines(variables).trimEnd().split('\n'))
    }),
  )

  reportingCommand(program, 'dashboard', "print the dashboard's address, with the key in it", [
    'berth dashboard',
    'xdg-open "$(berth dashboard)"',
  ]).action(
    withClient(async (client, options: Json) => {
      await client.call('GET /key')
      const url = `${client.url}/dashboard/#key=${encodeURIComponent(client.key)}`
      await report(options, { url }, url)
      hint('Whoever has this address has the key.')
    }),
  )
}
