/** Mount points that every image has, so that a runtime can put the agent and a disk into a read-only root. */
export const guestPaths = {
  agent: '/.berth/agent',
  disk: '/.berth/disk',
  root: '/.berth/root',
} as const

/** What template builds use in a guest. None of it is in a saved disk. */
export const buildPaths = {
  /** Programs that need nothing of the image around them. */
  tools: '/.berth/tools',
  work: '/.berth/work',
  upload: '/.berth/work/upload',
  image: '/.berth/work/image.erofs',
  /** The template's `user` and `workdir`, as JSON. */
  defaults: '/.berth/defaults.json',
} as const

export const DEFAULT_USER = 'user'
export const DEFAULT_PATH = '/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin'

export const GUEST_LOADER = 'ld-linux-x86-64.so.2'

/** Keeps Bun from loading .env or bunfig.toml, which can run code, and from fetching packages. */
export const BUN_FLAGS = ['--no-env-file', '--config=/dev/null', '--no-install']

export const GUEST_PROGRAMS = ['agent', 'sudo', 'interpreter'] as const

/** Runs one of the agent's programs through its own loader and libc, so that any image will do. */
export const guestCommand = (program: (typeof GUEST_PROGRAMS)[number]) => [
  `${guestPaths.agent}/${GUEST_LOADER}`,
  ...['--library-path', guestPaths.agent],
  `${guestPaths.agent}/bun`,
  ...BUN_FLAGS,
  `${guestPaths.agent}/${program}.js`,
]

/** Where E2B's own agent listens. Clients name this port for all that Berth's agent does. */
export const ENVD_PORT = 49_983

/** Where E2B's clients look for the code interpreter: its template, and its port. */
export const CODE_INTERPRETER = 'code-interpreter-v1'
export const INTERPRETER_PORT = 49_999

/** Where `update-ca-certificates` finds the installation's CA, and the bundle that it makes. */
export const GUEST_CA_FILE = '/usr/local/share/ca-certificates/berth.crt'
export const GUEST_CA_BUNDLE = '/etc/ssl/certs/ca-certificates.crt'

/** For the programs that bring a list of CAs of their own. */
export const GUEST_TRUST_VARIABLES = {
  NODE_EXTRA_CA_CERTS: GUEST_CA_FILE,
  SSL_CERT_FILE: GUEST_CA_BUNDLE,
  REQUESTS_CA_BUNDLE: GUEST_CA_BUNDLE,
}

/** What the agent is told, as its one argument, when it is the init of a virtual machine. */
export interface MachineSettings {
  memoryMiB: number
  /** The only VSOCK address that it takes connections from. */
  hostCid: number
}

export const AGENT_VSOCK_PORT = 1024
/** What the agent says first on each VSOCK connection, which shows that the connection was not reset on its way. */
export const AGENT_GREETING = 'berth\n'
