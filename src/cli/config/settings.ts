import { hostname } from 'node:os'
import { parseRange } from '../../common/address-ranges.ts'
import { isHostAndPort, unbracketed } from '../../common/host-names.ts'
import { WorkerId } from '../../identity/execution.ts'
import { DEFAULT_DATA_FOLDER } from '../env-file.ts'
import { LOG_LEVELS } from '../logger.ts'
import { DEFAULT_BOOT_SECONDS, DEFAULT_CACHE_FOLDER } from '../setup/provision.ts'
import { between, matching, oneOf, origin, path, sizes, yesOrNo } from '../values.ts'
import { MAX_SLOTS } from '../worker-child.ts'

export type ServerCommand = 'up' | 'control' | 'worker' | 'doctor'

/** One setting: the flag `--KEY`, the variable `BERTH_KEY` and the file's `KEY`. */
export interface Setting {
  key: string
  /** What the help calls its value. A switch has none. */
  value?: string
  about: string
  parse(text: string): string | number | boolean
  default?: string | number
  isList?: boolean
  commands: ServerCommand[]
  neededBy?: ServerCommand
}

const address = matching(isHostAndPort, 'It must be HOST:PORT.')
const reachable = matching(
  (text) => !/^(0\.0\.0\.0|\[::\]):/.test(address(text)),
  'It must be an address that other machines can dial.',
)
const serviceAccount = matching((text) => /^[a-z0-9-]+:[a-z0-9.-]+$/.test(text), 'It must be NAMESPACE:NAME.')
export const processName = matching(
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
const { cpus, memory, disk } = sizes

/** A name that no other machine has, as far as that can be guessed. */
export const MACHINE_NAME = hostname()
  .toLowerCase()
  .replaceAll(/[^a-z0-9]+/g, '-')
  .replace(/^-/, '')
  .slice(0, 63)

type Row = [usage: string, about: string, parse: Setting['parse'], more?: Partial<Setting>]

const of = (commands: ServerCommand[], ...rows: Row[]): Setting[] =>
  rows.map(([usage, about, parse, more]) => {
    const [key = '', value] = usage.split(' ')
    return { key, value, about, parse, commands, ...more }
  })

/** The one schema of `up`, `control`, `worker` and `doctor`. docs/cli.md has it as a table. */
// biome-ignore format: a row to a line
export const settings: Setting[] = [
  ...of(['up'],
    ['workers <count>', 'how many workers to run', between(0, 64), { default: 2 }],
  ),
  ...of(['up', 'control'],
    ['port <port>', 'the HTTP port; 0 takes a free one', between(0, 65_535), { default: 7480 }],
    ['host <address>', 'the address to listen on', unbracketed, { default: '127.0.0.1' }],
    ['public-url <url>', 'the address that clients use', origin],
    ['tls-cert <file>', 'serve TLS and HTTP/2 with this certificate; it is reloaded when it changes', path],
    ['tls-key <file>', "the certificate's key", path],
    ['behind-proxy', 'allow a non-loopback address, as a proxy in front adds TLS', yesOrNo],
    ['private-ports', "make every sandbox's ports need its traffic token", yesOrNo],
    ['cpus <count>', "each new sandbox's CPUs", cpus, { default: 2 }],
    ['memory-mib <size>', "each new sandbox's memory", memory, { default: 1024 }],
    ['disk-mib <size>', "each new sandbox's writable disk", disk, { default: 10_240 }],
    ['max-cpus <count>', 'the most CPUs that a template or a sandbox may ask for', cpus, { default: 8 }],
    ['max-memory-mib <size>', 'the same for memory', memory, { default: 8192 }],
    ['max-disk-mib <size>', "the same for disk, and the size of a build's", disk, { default: 20_480 }],
    ['build-store-mib <size>', "the bound on a tenant's uploads, cache and built images", between(1, 2 ** 30), { default: 102_400 }],
    ['local-registry <port>', "let builds pull images from this port of their worker's localhost", between(1, 65_535)],
    ['pip-index-url <url>', "where the code interpreter's packages come from (default: PyPI)", packageIndex],
    ['lease-seconds <seconds>', "how long a worker's sandboxes run without word from the control plane", between(2, 3600), { default: 30 }],
    ['cluster-listen <host:port>', 'where workers join, with BERTH_JOIN_TOKEN', address, { neededBy: 'control' }],
    ['worker-account <namespace:name>', 'let pods of this service account join', serviceAccount],
    ['certificate-seconds <seconds>', "how long a worker's certificate lasts", between(3, 30 * 86_400), { default: 86_400 }],
  ),
  ...of(['control'],
    ['drain-seconds <seconds>', 'how long requests have to finish when it stops', between(0, 86_400), { default: 20 }],
  ),
  ...of(['worker'],
    ['control <host:port>', "a replica's --cluster-listen address", address, { isList: true, neededBy: 'worker' }],
    ['listen <host:port>', 'where the replicas can reach this worker', reachable, { neededBy: 'worker' }],
    ['service-account-token <file>', 'join as a pod, with this token and BERTH_TRUST_KEY', path],
    ['drain-seconds <seconds>', 'how long it waits out an outage when it stops', between(0, 86_400), { default: 30 }],
  ),
  ...of(['control', 'worker'],
    ['name <name>', "its name in the cluster (default: the machine's)", processName],
  ),
  ...of(['up', 'worker'],
    ['data-dir <folder>', 'where everything is stored', path, { default: DEFAULT_DATA_FOLDER }],
    ['store <url>', 'keep snapshots in s3://BUCKET[/PREFIX] (default: in the data folder)', String],
    ['store-cache-mib <size>', "the bound on a worker's copies from the bucket", between(0, 2 ** 24), { default: 4096 }],
    ['slots <count>', 'the most sandboxes on one worker (default: by memory)', between(1, MAX_SLOTS)],
    ['pool-size <count>', 'the guests that a worker keeps ready for each template in use', between(0, 1000), { default: 2 }],
    ['pool-mib <size>', "the memory for all of a worker's ready guests", between(0, 2 ** 24), { default: 512 }],
    ['egress-open <range>', 'let sandboxes reach this range, which is not public', range, { isList: true }],
    ['dns-server <address>', "look sandboxes' names up here (default: the host's)", dnsServer, { isList: true }],
    ['upstream-proxy <url>', "send sandboxes' connections through this proxy", proxyUrl],
    ['upstream-ca <file>', 'also trust these CAs for the hosts that get credentials', path],
  ),
  ...of(['up', 'worker', 'doctor'],
    ['cache-dir <folder>', 'where set-up keeps what it builds', path, { default: DEFAULT_CACHE_FOLDER }],
    ['runtime <name>', 'use firecracker or gvisor, or fail (default: Firecracker if it boots here)', oneOf(['firecracker', 'gvisor'])],
    ['runsc <file>', "a gVisor binary to use instead of Debian's", path],
    ['firecracker <folder>', 'where firecracker and jailer are (default: on PATH)', path],
    ['guest-kernel <file>', "a vmlinux to use instead of Debian's", path],
    ['guest-initramfs <file>', "an archive to unpack over Berth's initramfs", path],
    ['boot-seconds <seconds>', 'how long a virtual machine may take to boot', between(1, 3600), { default: DEFAULT_BOOT_SECONDS }],
  ),
  ...of(['up', 'control', 'worker'],
    ['status-listen <host:port>', 'serve /health, /live and /metrics here, with no key', address],
    ['log-level <level>', 'error, warn, info, or debug, which logs every request', oneOf(LOG_LEVELS), { default: 'info' }],
  ),
]

/** These have no flag and no key in the file. */
export const SECRET_KEYS = ['database-url', 'master-key', 'operator-key', 'join-token', 'trust-key']

export const settingsOf = (command: ServerCommand) => settings.filter(({ commands }) => commands.includes(command))

export const variableOf = (key: string) => `BERTH_${key.toUpperCase().replaceAll('-', '_')}`
