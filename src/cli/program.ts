import { Command } from 'commander'
import { version } from '../../package.json'
import { addAccessCommands } from './commands/access.ts'
import { addCopyCommand } from './commands/cp.ts'
import { examples } from './commands/define.ts'
import { addEventsCommand } from './commands/events.ts'
import { addKeyCommands } from './commands/keys.ts'
import { addPlacementCommands } from './commands/placement.ts'
import { addPortForwardCommand } from './commands/port-forward.ts'
import { addRunningCommands } from './commands/running.ts'
import { addSandboxCommands } from './commands/sandboxes.ts'
import { addTemplateCommands } from './commands/templates.ts'
import { addWorkerCommands } from './commands/workers.ts'

const CLIENT_COMMANDS = {
  'Working in a sandbox:': [addRunningCommands, addCopyCommand, addPortForwardCommand],
  'Managing sandboxes:': [addSandboxCommands, addPlacementCommands, addEventsCommand],
  'Managing a server:': [addTemplateCommands, addWorkerCommands, addKeyCommands],
  'Connecting other tools:': [addAccessCommands],
}

/** The servers' modules take long to load, so they are left out once the `wanted` command has been found. */
export async function programFor(wanted = ''): Promise<Command> {
  const program = new Command('berth')
    .description('Self-hosted sandboxes for AI agents')
    .version(version)
    .showSuggestionAfterError()
    .enablePositionalOptions()
    .commandsGroup('Help:')
    .helpCommand(true)
    .configureHelp({ subcommandTerm: (command) => command.name() })
    .addHelpText(
      'after',
      examples([
        'sudo berth up                  # serve, in one terminal',
        'eval "$(sudo berth env)"       # in another, take its address and key',
        "berth run python3 -c 'print(6 * 7)'",
        'berth COMMAND --help',
      ]),
    )
  for (const [heading, adders] of Object.entries(CLIENT_COMMANDS))
    for (const add of adders) add(program.commandsGroup(heading))
  const isFound = () => program.commands.some((command) => [command.name(), ...command.aliases()].includes(wanted))
  if (!isFound()) program.addCommand((await import('./mcp.ts')).mcpCommand())
  if (!isFound()) (await import('./commands/server.ts')).addServerCommands(program.commandsGroup('Running a server:'))
  return program
}
