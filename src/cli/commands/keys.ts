import type { Command } from 'commander'
import type { KeyScope } from '../../control/api-keys.ts'
import { mistake } from '../failure.ts'
import { hint, printTable, relativeTime, report } from '../output.ts'
import { duration } from '../values.ts'
import { examples, type Json, reportingCommand, withClient } from './define.ts'

type NewKey = Json & { tenant?: string; name?: string; scope?: KeyScope[]; expiresIn?: number }

export function addKeyCommands(program: Command): void {
  const keys = program
    .command('keys')
    .description('list, create and revoke API keys')
    .addHelpText('after', examples(['berth keys ls', 'berth keys create --tenant acme']))

  reportingCommand(keys, 'ls', 'list the keys that are not revoked', ['berth keys ls', 'berth keys ls --tenant acme'])
    .option('--tenant <name>', "only this tenant's")
    .action(
      withClient(async (client, options: Json & { tenant?: string }) =>
        printTable(options, await client.call('GET /keys', { query: { tenant: options.tenant } }), {
          ID: ({ id }) => id,
          TENANT: ({ tenant }) => tenant,
          NAME: ({ name }) => name,
          SCOPES: ({ scopes }) => scopes.join(),
          CREATED: ({ createdAt }) => relativeTime(createdAt),
          EXPIRES: ({ expiresAt }) => expiresAt && relativeTime(expiresAt),
        }),
      ),
    )

  reportingCommand(keys, 'create', 'create a key, and print it this once', [
    'berth keys create --tenant acme > acme.key',
    'berth keys create --name grafana --scope read,metrics --expires-in 90d',
  ])
    .option('--tenant <name>', "whose it is; a new tenant is made (default: the caller's)")
    .option('--name <name>', 'what it is for')
    .option(
      '--scope <scopes>',
      'any of read, sandboxes, secrets, metrics and operator (default: sandboxes,secrets)',
      (text, earlier: string[] = []) => [...earlier, ...text.split(',')],
    )
    .option('--expires-in <duration>', 'how long it lasts (default: until it is revoked)', duration)
    .action(
      withClient(async (client, { name, scope, expiresIn, ...options }: NewKey) => {
        const tenant = options.tenant ?? (await client.call('GET /key')).tenant
        const expiresAt = expiresIn ? new Date(Date.now() + expiresIn).toISOString() : undefined
        const made = await client.call('POST /keys', { body: { tenant, name, scopes: scope, expiresAt } })
        await report(options, made, made.key)
        hint(`It is not shown again. Its ID is ${made.id}, and its tenant ${tenant}.`)
      }),
    )

  reportingCommand(keys, 'revoke', 'revoke a key, with its tokens and streams', ['berth keys revoke 7hq2'])
    .argument('<id>', "a key's ID from `berth keys ls`, or a unique prefix of it")
    .action(
      withClient(async (client, typed: string, options: Json) => {
        const [key, ...others] = (await client.call('GET /keys')).filter(({ id }) => typed && id.startsWith(typed))
        // What was typed may be the key itself, so it is not repeated.
        if (!key || others.length > 0)
          throw mistake(`${key ? 'more than one' : 'no'} key has such an ID\n\`berth keys ls\` lists the IDs`)
        await client.call('DELETE /keys/{id}', { id: key.id })
        await report(options, key, key.id)
      }),
    )
}
