import { Argument, type Command, Option } from 'commander'
import type { BerthClient } from '../../client/client.ts'
import { clientOf, findServer, withConnection } from '../connection.ts'
import { advised, Exit } from '../failure.ts'
import { pairs } from '../values.ts'

export interface Json {
  json?: boolean
}

export const examples = (lines: string[]) => `\nExamples:\n${lines.map((line) => `  ${line}`).join('\n')}`

export const sandboxArgument = (name = '<sandbox>') => new Argument(name, "a sandbox's ID, or a unique prefix of it")

export const envOption = () =>
  new Option('-e, --env <name[=value]>', 'set a variable, by default to its value here (repeatable)').argParser(
    pairs(process.env),
  )

/** A command that talks to a server. */
export const clientCommand = (parent: Command, name: string, about: string, shown: string[]) =>
  withConnection(parent.command(name).description(about)).addHelpText('after', examples(shown))

/** One whose result programs can read. */
export const reportingCommand: typeof clientCommand = (...definition) =>
  clientCommand(...definition).option('--json', 'print JSON')

/** The action of a client command: `work` gets the client, then the arguments and options. */
export function withClient<Given extends unknown[]>(
  work: (client: BerthClient, ...given: Given) => Promise<unknown>,
  failureCode = 1,
) {
  return async function (this: Command, ...given: Given): Promise<void> {
    let server = { url: '', key: '', keyFrom: '' }
    try {
      server = findServer(this.opts())
      await work(clientOf(server), ...given)
    } catch (error) {
      throw error instanceof Exit ? error : new Exit(failureCode, advised(error, server))
    }
  }
}
