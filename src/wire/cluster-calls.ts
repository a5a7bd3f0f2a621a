import { z } from 'zod'
import { EdgeIdentity, ExecutionIdentity, Placement, SandboxId, WorkerId } from '../identity/execution.ts'
import { KeyBundle } from '../identity/key-bundle.ts'
import type { Service } from './contract.ts'

// The calls between the control plane and its workers. Each may be repeated, delayed or overtaken.

const counter = z.int().positive()
const strings = z.array(z.string())
const done = z.object({})

export const Digest = z.string().regex(/^[0-9a-f]{64}$/)
export const SnapshotId = z.string().regex(/^[a-z0-9]{1,64}$/)

/** What a guest, and any snapshot of its memory, needs of a worker. */
export const Needs = z.object({ runtime: z.string(), cpuFeatures: strings })
export type Needs = z.infer<typeof Needs>

/** What a worker has. New guests get the first runtime. */
export const Offer = z.object({ runtimes: z.tuple([z.string()], z.string()), cpuFeatures: strings })
export type Offer = z.infer<typeof Offer>

/** What the worker lacks, if anything. */
export function shortfall({ runtimes, cpuFeatures }: Offer, needs: Needs): string | undefined {
  if (!runtimes.includes(needs.runtime)) return `it needs ${needs.runtime}`
  const missing = needs.cpuFeatures.filter((feature) => !cpuFeatures.includes(feature))
  return missing.length > 0 ? `it needs a CPU with ${missing.join(', ')}` : undefined
}

/** The digest is the manifest's, which in turn holds the digest of every chunk. A disk alone has no needs. */
export const SnapshotRef = z.object({ id: SnapshotId, digest: Digest, memory: z.boolean(), needs: Needs.optional() })
export type SnapshotRef = z.infer<typeof SnapshotRef>

export const Resources = z.object({ cpus: counter, memoryMiB: counter, diskMiB: counter })
export type Resources = z.infer<typeof Resources>

/** All that decides what a new guest is like. */
export const Blueprint = z.object({ image: Digest, resources: Resources, snapshot: SnapshotRef.optional() })
export type Blueprint = z.infer<typeof Blueprint>

export const Launch = Blueprint.extend({
  sandbox: SandboxId,
  generation: counter,
  /** Others like it are to be expected, so it is worth a place in the pool. */
  isFromTemplate: z.boolean().optional(),
})
export type Launch = z.infer<typeof Launch>

/** A SOCKS5 proxy for all of one sandbox's connections. */
export const EgressProxy = z.object({
  host: z.string(),
  port: counter,
  username: z.string().optional(),
  password: z.string().optional(),
  tls: z.object({ serverName: z.string().optional(), caCert: z.string().optional() }).optional(),
})
export type EgressProxy = z.infer<typeof EgressProxy>

export const Activation = z.object({
  identity: ExecutionIdentity,
  history: z.string(),
  env: z.record(z.string(), z.string()),
  /** False after a pause, whose callers have all been told that their streams ended. */
  keepStreams: z.boolean(),
  network: z.object({
    egress: z.object({ allow: strings, deny: strings, inject: strings }),
    proxy: EgressProxy.optional(),
    /** A port of the worker's own loopback, which the guest then finds at its gateway's address. */
    hostPort: counter.optional(),
    caCertificate: z.string(),
  }),
})
export type Activation = z.infer<typeof Activation>

export const Checkpoint = z.object({
  sandbox: SandboxId,
  generation: counter,
  activation: counter,
  snapshot: SnapshotId,
  memory: z.boolean(),
  /** Whether this activation must never serve again. */
  fence: z.boolean(),
})
export type Checkpoint = z.infer<typeof Checkpoint>

/** `unadopted`: alive, but not yet activated under this boot. `cut_off`: alive, with its bridge gone. */
export const Health = z.discriminatedUnion('state', [
  z.object({ state: z.enum(['well', 'unadopted', 'cut_off']), activation: z.int() }),
  z.object({ state: z.literal('dead'), reason: z.string() }),
])
export type Health = z.infer<typeof Health>

export const Sample = z.object({
  at: z.number(),
  cpuPercent: z.number(),
  memoryBytes: z.number(),
  cacheBytes: z.number(),
  diskBytes: z.number(),
})
export type Sample = z.infer<typeof Sample>

const Resident = z.object({ sandbox: SandboxId, generation: counter })
export type Resident = z.infer<typeof Resident>

/** The store shows that this generation, or a later, has already served: the database is older than that. */
const Surpassed = z.object({ surpassedBy: counter })
export type Surpassed = z.infer<typeof Surpassed>

/** `hold` is the row that keeps the image until a template refers to it. */
export const BuiltImage = z.object({ hold: SnapshotId, digest: Digest })
export type BuiltImage = z.infer<typeof BuiltImage>

const CapturedImage = z.object({ digest: Digest, size: z.int() })
const UploadPart = z.object({ upload: SnapshotId, part: z.int().nonnegative() })

export const workerCalls = {
  /** Starts or restores a generation, closed to traffic. */
  launch: { request: Launch.extend({ boot: counter }), reply: z.union([Needs, Surpassed]) },
  /** Verifies the bridge and transport, and opens one activation to traffic. */
  activate: { request: Activation, reply: done },
  /** Answers once the snapshot is durable. */
  checkpoint: { request: Checkpoint, reply: SnapshotRef },
  /** Destroys every generation up to this one, and refuses them from then on. */
  retire: { request: Resident, reply: done },
  inspect: { request: Resident, reply: Health },
  samples: { request: Resident, reply: z.array(Sample) },
  /** In Prometheus's text format. */
  metrics: { request: done, reply: z.string() },
  listSnapshots: { request: z.object({ after: z.string() }), reply: z.array(SnapshotId) },
  /** The sandboxes whose generations the store has a record of. */
  listGenerations: { request: z.object({ after: z.string() }), reply: z.array(SandboxId) },
  dropGenerations: { request: z.object({ ids: z.array(SandboxId) }), reply: done },
  dropSnapshots: { request: z.object({ ids: z.array(SnapshotId) }), reply: done },
  /** Stores the image that a build has packed in this guest. Answers once it is durable. */
  captureImage: { request: Resident.extend({ hold: SnapshotId, maxBytes: counter }), reply: CapturedImage },
  /** In bytes before compression, leaving out what it shares with an earlier one. */
  measureSnapshot: { request: z.object({ snapshot: SnapshotRef, since: SnapshotRef.optional() }), reply: z.int() },
  listImages: { request: done, reply: z.array(BuiltImage) },
  dropImage: { request: BuiltImage, reply: done },
  putUploadPart: { request: UploadPart.extend({ base64: z.string() }), reply: done },
  getUploadPart: { request: UploadPart, reply: z.string() },
  dropUpload: { request: z.object({ upload: SnapshotId }), reply: done },
}
export type WorkerService = Service<typeof workerCalls>

export const Renewal = z.object({
  placement: Placement,
  address: z.string().max(300),
  offer: Offer,
  slots: counter,
  /** The IDs of its own folder, in which its last boot's guests are, and of its store; and its image for `base`. */
  premises: z.object({ home: z.string().max(64), store: z.string().max(64), baseImage: Digest }),
  /** Of the key bundles that it and its gateways hold: the oldest, and its own. */
  keyVersions: z.object({ oldest: z.int(), own: z.int() }),
  /** Its machine's addresses, and the digest of the cluster's as it last heard them. */
  machine: z.object({ addresses: z.array(z.string().max(45)), clusterDigest: z.string() }),
  /** The generations that it holds in good health. */
  well: z.array(Resident.extend({ activation: z.int() })),
  notices: z.array(
    z.object({
      sandbox: SandboxId,
      kind: z.enum(['out_of_memory', 'egress']),
      detail: z.record(z.string(), z.string().optional()),
    }),
  ),
})
export type Renewal = z.infer<typeof Renewal>

/** The template that every worker keeps guests ready for, and the CA that guests trust. */
const Warmth = z.object({ base: Blueprint, caCertificate: z.string() })
export type Warmth = z.infer<typeof Warmth>

export const LeaseGrant = z.object({
  leaseMs: counter,
  /** Every generation that is placed on the worker. The lease covers no other. */
  placed: z.array(Resident),
  keys: KeyBundle,
  warmth: Warmth,
  /** The addresses of all Berth's machines, which no sandbox may reach. Sent only when they have changed. */
  cluster: z.object({ addresses: strings, digest: z.string() }).optional(),
})
export type LeaseGrant = z.infer<typeof LeaseGrant>

/** What a gateway needs to stand in for one host. The certificate is short-lived, and for that name alone. */
export const Injection = z.object({ cert: z.string(), key: z.string(), headers: z.record(z.string(), z.string()) })
export type Injection = z.infer<typeof Injection>

export const controlCalls = {
  renew: { request: Renewal, reply: LeaseGrant },
  injection: { request: Resident.extend({ host: z.string() }), reply: Injection },
  /** Answers once the worker's sandboxes are moved or paused. */
  leave: { request: z.object({ boot: counter }), reply: done },
}
export type ControlService = Service<typeof controlCalls>

/** The first call on a link, and its reply: each end names itself. */
export const Hello = z.discriminatedUnion('role', [
  z.object({ role: z.literal('control'), edge: EdgeIdentity }),
  z.object({ role: z.literal('worker'), worker: WorkerId, podUid: Placement.shape.podUid }),
])
export type Hello = z.infer<typeof Hello>
