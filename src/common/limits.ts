export const KiB = 1024
export const MiB = 1024 * KiB
export const SECOND = 1000
export const MINUTE = 60 * SECOND
export const HOUR = 60 * MINUTE
export const DAY = 24 * HOUR

/** The main bounds, in bytes, milliseconds or a count. docs/limits.md gives each one's behaviour on overflow. */
export const limits = {
  framePayload: MiB,
  recordPayload: 256 * KiB,
  streamWindow: MiB,
  /** On a process's WebSocket: inputs that are not acknowledged, and resizes and signals that are not done. */
  pendingMessages: 256,
  streamsPerSandbox: 4096,
  /** Bytes queued for a guest that is not reading, past which new operations are refused. */
  guestBacklog: 64 * MiB,
  /** How long an operation waits for an execution, and the agent for a detached caller. */
  stall: 2 * MINUTE,

  headers: 64 * KiB,
  restBody: MiB,
  rpcMessage: 64 * MiB,
  /** An operation's arguments: a command line with its environment, say. */
  operationArguments: 960 * KiB,
  sandboxEnvironment: 256 * KiB,
  sandboxMetadata: 64 * KiB,
  sandboxLifetime: 30 * DAY,
  listPage: 1000,
  forks: 20,
  filesPerUpload: 100_000,
  fileMetadata: 16 * KiB,
  /** What the edge holds whole for one sandbox at once: messages to it, and answers such as listings. */
  heldPerSandbox: 128 * MiB,
  signedUrlCandidates: 20_000,
  signedUrlSearches: 64,

  processesPerUser: 512,
  openFiles: 65_536,
  retainedOutput: MiB,
  retainedExits: 16,
  readerLag: 4 * MiB,
  readerStall: 2 * SECOND,
  watchBacklog: 16 * MiB,
  watchers: 1024,
  watcherEvents: 100_000,

  /** The 102s and 103s passed on for one request. Together they also fit in `headers`. */
  interimAnswers: 32,
  portConnections: 2048,
  /** What the agent keeps unacknowledged for all of them together, beyond a quarter of a window each. */
  portWindows: 8 * MiB,
  /** A sandbox may have one connection whose client is behind for each this much of its memory. */
  memoryPerStalledConnection: 8 * MiB,
  outboundConnections: 256,
  /** Above all that a bridge's other limits let it hold. */
  bridgeMemory: 1024 * MiB,
  lookupsAtOnce: 64,
  egressEntries: 1000,
  egressSettings: 256 * KiB,
  secretsInRules: 50,
  secretsPerTenant: 10_000,

  templatesPerTenant: 1000,
  tagsPerCall: 100,
  buildSteps: 500,
  buildTime: HOUR,
  buildLog: 8 * MiB,
  /** How long a start command may take to become ready. */
  readiness: 10 * MINUTE,
  /** How long a resume waits for that. */
  readinessAtResume: 30 * SECOND,
  /** How long a create waits for a template's first build. E2B's clients give up after a minute. */
  firstUse: 50 * SECOND,
  /** How long a cached step is kept unused, and a build without a tag. */
  buildCacheKept: 7 * DAY,
  uploadKept: DAY,
  codeContexts: 32,
  codeCallsPerContext: 64,
  codeRequest: 8 * MiB,
  /** One result, or one piece of printed text. */
  codeOutput: 32 * MiB,
  codeBacklog: 32 * MiB,

  eventsPerSandbox: 1000,
  endedSandboxKept: DAY,
  metricSamples: 720,
} as const
