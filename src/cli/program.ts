import { hostname } from 'node:os'
import { Argument, Command, Option } from 'commander'
import { parseRange } from '../common/address-ranges.ts'
import { WorkerId } from '../identity/execution.ts'
import { runControl } from './control.ts'
import { doctor } from './doctor.ts'
import { DEFAULT_DATA_FOLDER } from './env-file.ts'
import { LOG_LEVELS } from './logger.ts'
import { mcpCommand } from './mcp.ts'
import { runRemoteWorker } from './remote-worker.ts'
import { DEFAULT_BOOT_SECONDS, DEFAULT_CACHE_FOLDER } from './setup/provision.ts'
import { up } from './up.ts'
import { between, matching, origin, path, repeatable } from './values.ts'
import { MAX_SLOTS } from './worker-child.ts'

const address = matching(
  (text) => /^[\w.:[\]-]+:\d+$/.test(text) && URL.canParse(`tls://${text}`),
  'It must be HOST:PORT.',
)
const reachable = matching(
  (text) => !/^(0\.0\.0\.0|\[::\]):/.test(address(text)),
  'It must be an address that other machines can dial.',
)
const serviceAccount = matching((text) => /^[a-z0-9-]+:[a-z0-9.-]+$/.test(text), 'It must be NAMESPACE:NAME.')
const host = (text: string) => text.replace(/^\[(.*)\]$/, '$1')
const workerName = matching(
  (text) => WorkerId.safeParse(text).success && text !== 'control',
  'Use lower-case letters, digits and hyphens.',
)

const range = matching((text) => Boolean(parseRange(text)), 'It must be an address, or a range like 10.1.0.0/16.')
const dnsServer = matching(
  (text) => Boolean(parseRange(text.replace(/^([\d.]+):\d{1,5}$/, '$1'))) && !text.includes('/'),
  'It must be an address, or ADDRESS:PORT.',
)
const packageIndex = matching(
  (text) => /^https?:\/\/[^@]+$/.test(text) && URL.canParse(text),
  'It must be an http or https URL with no password, as tenants can see it.',
)
const proxyUrl = matching(
  (text) => /^(http:\/\/.|socks5:\/\/.+:\d+$)/.test(text) && URL.canParse(text),
  'It must be like http://HOST:PORT or socks5://HOST:PORT.',
)

const dataDir = () =>
  new Option('--data-dir <folder>', 'where everything is stored').default(DEFAULT_DATA_FOLDER).argParser(path)

const file = (flags: string, about: string, variable: string) => new Option(flags, about).env(variable).argParser(path)

const logLevel = () =>
  new Option('--log-level <level>', 'debug logs every request')
    .choices(LOG_LEVELS)
    .default('info')
    .env('BERTH_LOG_LEVEL')

const withRuntimeChoice = (command: Command) =>
  command
    .addOption(
      file('--cache-dir <folder>', 'where set-up keeps what it builds', 'BERTH_CACHE_DIR').default(
        DEFAULT_CACHE_FOLDER,
      ),
    )
    .addOption(
      new Option('--runtime <name>', 'use this runtime or fail (default: Firecracker if it boots here, else gVisor)')
        .choices(['firecracker', 'gvisor'])
        .env('BERTH_RUNTIME'),
    )
    .addOption(file('--runsc <file>', "a gVisor binary to use instead of Debian's", 'BERTH_RUNSC'))
    .addOption(
      file('--firecracker <folder>', 'where firecracker and jailer are (default: on PATH)', 'BERTH_FIRECRACKER'),
    )
    .addOption(file('--guest-kernel <file>', "a vmlinux to use instead of Debian's", 'BERTH_GUEST_KERNEL'))
    .addOption(file('--guest-initramfs <file>', "an archive to unpack over Berth's initramfs", 'BERTH_GUEST_INITRAMFS'))
    .addOption(
      new Option('--boot-seconds <seconds>', 'how long a virtual machine may take to boot')
        .env('BERTH_BOOT_SECONDS')
        .default(DEFAULT_BOOT_SECONDS)
        .argParser(between(1, 3600)),
    )

const withWorkerSetup = (command: Command) =>
  withRuntimeChoice(command)
    .addOption(dataDir())
    .addOption(logLevel())
    .addOption(
      new Option('--store <url>', 'keep snapshots in s3://BUCKET[/PREFIX] (default: in the data folder)').env(
        'BERTH_STORE',
      ),
    )
    .option('--store-cache-mib <size>', "the bound on a worker's copies from the bucket", between(0, 2 ** 24), 4096)
    .option('--slots <count>', 'the most sandboxes on one worker (default: by memory)', between(1, MAX_SLOTS))
    .option(
      '--egress-open <range>',
      'let sandboxes reach this range, which is not public (repeatable)',
      repeatable(range),
    )
    .option(
      '--dns-server <address>',
      "look sandboxes' names up here (repeatable; default: the host's)",
      repeatable(dnsServer),
    )
    .addOption(
      new Option('--upstream-proxy <url>', "send sandboxes' connections through this proxy")
        .env('BERTH_UPSTREAM_PROXY')
        .argParser(proxyUrl),
    )
    .option('--upstream-ca <file>', 'also trust these CAs for the hosts that get credentials', path)

const clusterListen = () =>
  new Option('--cluster-listen <host:port>', 'where workers join, with BERTH_JOIN_TOKEN').argParser(address)
const statusListen = () =>
  new Option('--status-listen <host:port>', 'serve /health, /live and /metrics here, with no key').argParser(address)

const withControlSetup = (command: Command) =>
  command
    .option('--port <port>', 'the HTTP port; 0 takes a free one', between(0, 65_535), 7480)
    .option('--host <address>', 'the address to listen on', host, '127.0.0.1')
    .option('--tls-cert <file>', 'serve TLS and HTTP/2 with this certificate; it is reloaded when it changes', path)
    .option('--tls-key <file>', "the certificate's key", path)
    .option('--private-ports', "make every sandbox's ports need its traffic token")
    .option('--behind-proxy', 'allow a non-loopback address, as a proxy in front adds TLS')
    .option('--public-url <url>', 'the address that clients use', origin)
    .option(
      '--lease-seconds <seconds>',
      "how long a worker's sandboxes run without word from the control plane",
      between(2, 3600),
      30,
    )
    .option('--cpus <count>', "each new sandbox's CPUs", between(1, 1024), 2)
    .option('--memory-mib <size>', "each new sandbox's memory", between(256, 2 ** 24), 1024)
    .option('--disk-mib <size>', "each new sandbox's writable disk", between(16, 2 ** 24), 10_240)
    .option('--max-cpus <count>', 'the most CPUs that a template or a sandbox may ask for', between(1, 1024), 8)
    .option('--max-memory-mib <size>', 'the same for memory', between(256, 2 ** 24), 8192)
    .option('--max-disk-mib <size>', "the same for disk, and the size of a build's", between(16, 2 ** 24), 20_480)
    .option(
      '--build-store-mib <size>',
      "the bound on a tenant's uploads, cache and built images",
      between(1, 2 ** 30),
      102_400,
    )
    .option(
      '--local-registry <port>',
      "let builds pull images from this port of their worker's localhost",
      between(1, 65_535),
    )
    .option('--pip-index-url <url>', "where the code interpreter's packages come from (default: PyPI)", packageIndex)
    .option('--worker-account <namespace:name>', 'let pods of this service account join', serviceAccount)
    .option('--certificate-seconds <seconds>', "how long a worker's certificate lasts", between(3, 30 * 86_400), 86_400)
    .addOption(statusListen())

/** A name that no other machine has, as far as that can be guessed. */
const MACHINE_NAME = hostname()
  .toLowerCase()
  .replaceAll(/[^a-z0-9]+/g, '-')
  .replace(/^-/, '')
  .slice(0, 63)

export const program = new Command('berth')
  .description('Self-hosted sandboxes for AI agents')
  .showSuggestionAfterError()

withControlSetup(withWorkerSetup(program.command('up').description('set up what is missing, and serve')))
  .option('--workers <count>', 'how many workers to run', between(0, 64), 2)
  .addOption(clusterListen())
  .action(up)

withRuntimeChoice(program.command('doctor').description('say what this machine lacks')).action(doctor)

withControlSetup(program.command('control').description('run one replica of the control plane, on PostgreSQL'))
  .option('--name <name>', 'its name among the replicas', workerName, MACHINE_NAME)
  .addOption(clusterListen().makeOptionMandatory())
  .addOption(logLevel())
  .option('--drain-seconds <seconds>', 'how long requests have to finish when it stops', between(0, 86_400), 20)
  .addHelpText('after', '\nIt needs BERTH_DATABASE_URL, BERTH_MASTER_KEY, BERTH_OPERATOR_KEY and BERTH_JOIN_TOKEN.')
  .action(runControl)

withWorkerSetup(program.command('worker').description('run a worker that joins over mutual TLS'))
  .addArgument(new Argument('[name]', "the worker's name").argParser(workerName).default(MACHINE_NAME))
  .requiredOption('--control <host:port>', "a replica's --cluster-listen address (repeatable)", repeatable(address))
  .requiredOption('--listen <host:port>', 'where the replicas can reach this worker', reachable)
  .option('--service-account-token <file>', 'join as a pod, with this token and BERTH_TRUST_KEY', path)
  .option('--drain-seconds <seconds>', 'how long it waits out an outage when it stops', between(0, 86_400), 30)
  .addOption(statusListen())
  .addHelpText('after', '\nIt needs BERTH_JOIN_TOKEN, unless it is a pod.')
  .action(runRemoteWorker)

program.addCommand(mcpCommand())
