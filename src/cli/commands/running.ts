import type { Command } from 'commander'
import type { BerthClient } from '../../client/client.ts'
import { attach } from '../attach.ts'
import { requestFor, type SandboxOptions, throwawaySandbox, withSandboxOptions } from '../creation.ts'
import { mistake } from '../failure.ts'
import { hint } from '../output.ts'
import { sandboxId } from '../sandbox-ids.ts'
import { clientCommand, envOption, sandboxArgument, withClient } from './define.ts'

/** As with `docker run`, `env` and `timeout`: the failure is Berth's, and not the command's. */
const OWN_FAILURE = 125
const NOT_FOUND = 127
const LOGIN_SHELL = ['/bin/bash', '-l'] as const

interface Options {
  env?: Record<string, string>
  workdir?: string
  user?: string
  tty?: boolean
  stdin: boolean
}

const withProcessOptions = (command: Command) =>
  command
    .addOption(envOption())
    .option('-w, --workdir <folder>', 'the folder to start in')
    .option('-u, --user <name>', 'the user to run as')
    .option('--tty', 'give it a terminal (default: if stdin, stdout and stderr are one)')
    .option('-T, --no-tty', 'give it none')
    .option('-n, --no-stdin', 'leave stdin unread')
    .addHelpText('after', `\nThe exit code is the command's own, 128+N for signal N, or ${OWN_FAILURE} if Berth fails.`)
    .exitOverride(({ exitCode }) => process.exit(exitCode && OWN_FAILURE))

/** With no words, the login shell itself. Otherwise that loads the profile and passes them on as they are. */
async function execute(client: BerthClient, id: string, words: string[], { env, workdir, user, tty, stdin }: Options) {
  const isInteractive = stdin && [process.stdin, process.stdout, process.stderr].every(({ isTTY }) => isTTY)
  process.exitCode = await attach(client, id, {
    command: words.length > 0 ? [...LOGIN_SHELL, '-c', 'exec -- "$@"', 'berth', ...words] : [...LOGIN_SHELL],
    env,
    cwd: workdir,
    user,
    hasTerminal: tty ?? isInteractive,
    hasStdin: stdin,
  })
  if (process.exitCode === NOT_FOUND && words[0]?.includes(' '))
    hint("No shell splits the command. For a shell's line, run: bash -c 'LINE'")
}

export function addRunningCommands(program: Command): void {
  const run = clientCommand(program, 'run', 'run a command in a throwaway sandbox', [
    "berth run python3 -c 'print(6 * 7)'",
    'berth run -t code-interpreter-v1 python3 - < analysis.py',
    "berth run --no-internet -e TOKEN bash -c 'env | sort'",
    'berth run                  # a shell, in a sandbox that ends with it',
  ])
  withProcessOptions(withSandboxOptions(run))
    .argument('[command...]', 'the program and its arguments (default: a shell)')
    .passThroughOptions()
    .action(
      withClient(async (client, words: string[], options: Options & SandboxOptions) => {
        await using sandbox = await throwawaySandbox(client, requestFor(options))
        await execute(client, sandbox.id, words, options)
      }, OWN_FAILURE),
    )

  const exec = clientCommand(program, 'exec', 'run a command in a sandbox', [
    'berth exec k3f ls -la',
    'berth exec -u root k3f apt-get install -y jq',
    'berth exec k3f gzip < data.csv > data.csv.gz',
  ])
  withProcessOptions(exec)
    .addArgument(sandboxArgument())
    .argument('<command...>', 'the program and its arguments')
    .passThroughOptions()
    .action(
      withClient(async (client, typed: string, given: string[], options: Options) => {
        const words = given[0] === '--' ? given.slice(1) : given
        if (words.length === 0 || (words === given && given[0]?.startsWith('-')))
          throw mistake("the command must follow the sandbox's ID\nAs in: berth exec [OPTIONS] SANDBOX COMMAND...")
        await execute(client, await sandboxId(client, typed), words, options)
      }, OWN_FAILURE),
    )

  const shell = clientCommand(program, 'shell', 'open a terminal in a sandbox', [
    'berth shell k3f',
    'berth shell -u root k3f',
  ])
  withProcessOptions(shell)
    .addArgument(sandboxArgument())
    .addHelpText('after', 'It stays open through a move. Enter, ~ and . leave one that does not answer.')
    .action(
      withClient(
        async (client, typed: string, options: Options) => execute(client, await sandboxId(client, typed), [], options),
        OWN_FAILURE,
      ),
    )
}
