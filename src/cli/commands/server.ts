import { Argument, type Command } from 'commander'
import { addSettings, misspeltVariables, resolveSettings } from '../config/resolve.ts'
import { MACHINE_NAME, processName, type ServerCommand } from '../config/settings.ts'
import { runControl } from '../control.ts'
import { doctor } from '../doctor.ts'
import { warn } from '../output.ts'
import { runRemoteWorker } from '../remote-worker.ts'
import { up } from '../up.ts'
import { examples } from './define.ts'

const SOURCES = `
Each flag is also a variable and a key in the --config file: --log-level, BERTH_LOG_LEVEL, log-level.
A flag overrides a variable, and a variable overrides the file.`

function settingsFor(command: Command) {
  for (const warning of misspeltVariables(process.env)) warn(warning)
  return resolveSettings(command.name() as ServerCommand, command.opts(), process.env)
}

export function addServerCommands(program: Command): void {
  const define = (name: ServerCommand, about: string, needs: string, shown: string[]) =>
    addSettings(program.command(name).description(about), name).addHelpText(
      'after',
      `${SOURCES}${needs}\n${examples(shown)}`,
    )

  define('up', 'set up what is missing, and serve', '', [
    'sudo berth up',
    'sudo berth up --data-dir /srv/berth --port 8000 --workers 4',
    'sudo berth up --config /etc/berth/berth.toml',
  ]).action((_, command) => up(settingsFor(command)))

  define('doctor', 'say what this machine lacks', '', ['sudo berth doctor', 'sudo berth doctor --runtime firecracker'])
    .option('--json', 'print JSON')
    .action(({ json }, command) => doctor({ ...settingsFor(command), json }))

  define(
    'control',
    'run one replica of the control plane, on PostgreSQL',
    '\nIt needs BERTH_DATABASE_URL, BERTH_MASTER_KEY, BERTH_OPERATOR_KEY and BERTH_JOIN_TOKEN.',
    ['berth control --cluster-listen 10.0.0.1:7400'],
  ).action((_, command) => {
    const options = settingsFor(command)
    return runControl({ ...options, name: options.name ?? MACHINE_NAME })
  })

  define('worker', 'run a worker that joins over mutual TLS', '\nIt needs BERTH_JOIN_TOKEN, unless it is a pod.', [
    'sudo -E berth worker --control 10.0.0.1:7400 --listen 10.0.0.2:7401',
  ])
    .addArgument(new Argument('[name]', 'the same as --name').argParser(processName))
    .action((name, _, command) => {
      const options = settingsFor(command)
      return runRemoteWorker(name ?? options.name ?? MACHINE_NAME, options)
    })
}
