import { HOUR } from '../../src/common/limits.ts'
import type { Caller } from '../../src/control/authority.ts'
import type { ControlPlane } from '../../src/control/control-plane.ts'
import type { Sandbox, SandboxSpec } from '../../src/control/store/sandboxes.ts'
import type { SandboxId } from '../../src/identity/execution.ts'
import type { SnapshotRef } from '../../src/wire/cluster-calls.ts'
import type { Clients } from './clients.ts'
import type { Cluster, Controller } from './cluster.ts'

export const TENANT = 'tenant'
const MAX_SANDBOXES = 4

export type Action = keyof Owner['actions']

/** A tenant who is also the operator, and makes every kind of lifecycle call without waiting for the last. */
export class Owner {
  readonly callers: (Caller & { sandbox: SandboxId })[] = []
  /** Whether a lifecycle call may fail at all. */
  mayFail = true
  apiKey = ''
  readonly #templates: string[] = []

  constructor(
    private readonly cluster: Cluster,
    private readonly clients: Clients,
  ) {}

  readonly actions = {
    create: () => this.create(),
    move: (id: SandboxId) => this.#call(`move ${id}`, ({ lifecycle }) => lifecycle.move(id, undefined)),
    moveTo: (id: SandboxId) => {
      const to = this.#random.pick(this.cluster.machines).id
      return this.#call(`move ${id} to ${to}`, ({ lifecycle }) => lifecycle.move(id, to))
    },
    pause: (id: SandboxId) => this.#pauseAWhile(id, true),
    pauseDisk: (id: SandboxId) => this.#pauseAWhile(id, false),
    connect: (id: SandboxId) => this.connect(id, this.#random.chance(0.3)),
    tend: (id: SandboxId) => this.#call(`tend ${id}`, ({ lifecycle }) => lifecycle.tend(id)),
    timeout: (id: SandboxId) => {
      const ms = Math.round(this.#random.between(50, 3000))
      return this.#call(`end ${id} in ${ms} ms`, ({ lifecycle }) => lifecycle.setLife(id, ms))
    },
    kill: (id: SandboxId) => this.kill(id),
    recover: (id: SandboxId) => this.recover(id),
    fork: async (id: SandboxId) => {
      if (this.callers.length >= MAX_SANDBOXES) return
      const copies = await this.#call(`fork ${id}`, ({ snapshots }) => snapshots.fork(id, 1, HOUR), this.cluster.first)
      for (const copy of copies ?? []) if (!(copy instanceof Error)) await this.#adopt(copy)
    },
    snapshot: async (id: SandboxId) => {
      const how = { memory: this.#random.chance(0.7) }
      const take = ({ snapshots }: ControlPlane) => snapshots.create(TENANT, id, how)
      const template = await this.#call(`snapshot ${id}`, take, this.cluster.first)
      if (template) this.#templates.push(template.id)
    },
    removeSnapshot: async () => {
      // Someone may be making a last use of it.
      const used = this.#random.chance(0.5) && this.create()
      const id = this.#templates.shift()
      if (id) await this.#call(`remove snapshot ${id}`, ({ templates }) => templates.remove(TENANT, id))
      await Promise.all([used, this.#call('sweep', ({ snapshots }) => snapshots.sweep())])
    },
    sweep: () => this.#call('sweep', ({ snapshots }) => snapshots.sweep()),
    drain: async () => {
      const { id } = this.#random.pick(this.cluster.machines)
      await this.#call(`drain ${id}`, ({ caretaker }) => caretaker.evacuate(id))
      await this.#call(`undrain ${id}`, ({ fleet }) => fleet.setDraining(id, false))
    },
  }

  get #random() {
    return this.cluster.world.random
  }

  async create(onTimeout = this.#random.pick(['kill', 'pause', 'pause-disk'] as const)): Promise<void> {
    if (this.callers.length >= MAX_SANDBOXES) return
    const spec: SandboxSpec = {
      ...{ image: 'a'.repeat(64), resources: { cpus: 1, memoryMiB: 1, diskMiB: 1 }, env: {}, metadata: {} },
      onTimeout,
      autoResume: this.#random.chance(0.7),
    }
    const sandbox = await this.#call('create', async (control) => {
      const snapshot = await this.#someSnapshot(control)
      return control.lifecycle.create({ tenant: TENANT, template: 'base', spec, snapshot, lifeMs: HOUR })
    })
    if (sandbox) await this.#adopt(sandbox)
  }

  connect(id: SandboxId, reboot = false) {
    return this.#call(`connect ${id}`, ({ lifecycle }) => lifecycle.connect(id, HOUR, { reboot }))
  }

  kill(id: SandboxId) {
    this.cluster.oracle.states.killed.add(id)
    return this.#call(`kill ${id}`, ({ lifecycle }) => lifecycle.kill(id))
  }

  recover(id: SandboxId) {
    this.cluster.oracle.states.recovered.add(id)
    return this.#call(`recover ${id}`, async (control) =>
      control.lifecycle.recover(id, await this.#someSnapshot(control)),
    )
  }

  async #someSnapshot({ templates }: ControlPlane): Promise<SnapshotRef | undefined> {
    const [id] = this.#templates
    return id && this.#random.chance(0.7) ? (await templates.get(TENANT, id)).snapshot : undefined
  }

  async #pauseAWhile(id: SandboxId, memory: boolean): Promise<void> {
    await this.#call(`pause ${id}${memory ? '' : ' to disk'}`, ({ lifecycle }) => lifecycle.pause(id, { memory }))
    await this.cluster.world.sleep(this.#random.span(1, 1000))
    await this.connect(id)
  }

  async #adopt({ id }: Sandbox): Promise<void> {
    const token = await this.#call(`get a token for ${id}`, ({ authority }) => authority.issueToken(id, this.apiKey))
    if (token) this.callers.push({ sandbox: id, token })
  }

  #call<T>(what: string, work: (control: ControlPlane) => Promise<T>, controller?: Controller) {
    const via = controller ?? this.#random.pick(this.cluster.controllers)
    return this.clients.call(
      what,
      via,
      () => this.mayFail,
      () => work(via.control),
    )
  }
}
