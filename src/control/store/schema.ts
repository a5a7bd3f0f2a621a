import type { Generated, Kysely } from 'kysely'

// Times are milliseconds since 1970, flags are 0 or 1, and `json` columns hold text: all that SQLite and
// PostgreSQL treat alike.

export interface Schema {
  /** A quota that is null is no limit. */
  tenants: {
    id: string
    created_at: number
    max_running: number | null
    max_sandboxes: number | null
    max_snapshots: number | null
    requests_per_second: number | null
  }
  settings: { name: string; value: string }
  replicas: { name: string; boot: number; alive_until: number; machine_json: string; key_version: number }
  api_keys: {
    id: string
    tenant: string
    hash: string
    name: string | null
    scopes_json: string
    created_at: number
    expires_at: number | null
    revoked_at: number | null
  }
  workers: {
    id: string
    placement_json: string
    boot: number
    address: string
    machine_json: string
    offer_json: string
    slots: number
    lease_ends: number
    draining: number
    home: string
    /** The oldest key bundle that it or any of its gateways holds. */
    key_version: number
    /** Only orders workers for placement. Each renewal sets it right. */
    room: number
  }
  templates: {
    id: string
    /** Null for those that every tenant has. */
    tenant: string | null
    alias: string | null
    /**
     * - `named`: a tenant's template, whose tags name its builds.
     * - `build`: what one of them made. Its source is the template.
     * - `layer`: what a step of a build made. Its source is the cache's key.
     * - `hold`: only keeps a snapshot or an image from being swept. Its spec is the replica that has it.
     */
    kind: 'image' | 'snapshot' | 'named' | 'build' | 'layer' | 'hold'
    spec_json: string
    snapshot_id: string | null
    built_image: string | null
    source: string | null
    created_at: number
  }
  sandboxes: {
    id: string
    tenant: string
    idempotency_key: string | null
    template: string
    spec_json: string
    state_json: string
    /** Rises with each change of state, and fences whoever read the one before. */
    epoch: number
    /** The replica that made that change, and so drives whatever is under way. */
    owner: string
    started_at: number
    ends_at: number
    // Copies of parts of the state, for queries.
    phase: string
    worker: string | null
    generation: number
    activation: number
    boot: number | null
    snapshot_id: string | null
    pending_snapshot_id: string | null
    built_image: string | null
  }
  builds: {
    id: string
    template: string
    status: 'waiting' | 'building' | 'ready' | 'error'
    terms_json: string
    failure_json: string | null
    /** The replica that runs it, and the sandbox that it runs in. */
    owner: string | null
    sandbox: string | null
    /** With no tag, it is kept for a time from when it began or last had one. */
    kept_from: number
    created_at: number
  }
  build_logs: { build: string; number: number; entry_json: string }
  tags: { template: string; tag: string; build: string; created_at: number }
  /** The snapshots, by ID, and the images, by digest, that builds have made, with what each added to the store. */
  build_products: { id: string; tenant: string; size: number }
  /** Files for builds. One that is incomplete has no digest, and the size that is set aside for it. */
  uploads: {
    id: string
    tenant: string
    name: string
    size: number | null
    digest: string | null
    created_at: number
    used_at: number
  }
  /** Of a key and its value, which can be too long to index, or hold what PostgreSQL cannot. */
  labels: { sandbox: string; digest: string }
  /** Which API keys have obtained a sandbox's access token. */
  grants: { sandbox: string; api_key: string; issued_at: number }
  secrets: {
    id: string
    tenant: string
    name: string
    sealed: string
    version: number
    metadata_json: string
    created_at: number
    updated_at: number
  }
  events: { id: Generated<number>; sandbox: string; at: number; kind: string; detail_json: string }
}

export type Database = Kysely<Schema>
