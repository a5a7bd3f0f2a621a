import { BerthError } from '../common/errors.ts'
import { limits } from '../common/limits.ts'
import type { ApiKey } from '../control/api-keys.ts'
import { makeupOf } from '../control/store/sandboxes.ts'
import type { TemplateSpec } from '../control/templates.ts'
import type { SandboxId } from '../identity/execution.ts'
import type { Resources } from '../wire/cluster-calls.ts'
import type { BuildParts } from './parts.ts'
import { Shell } from './shell.ts'

export interface Bench {
  id: SandboxId
  shell: Shell
}

/** The one sandbox that a build has at a time. It is its tenant's own, under that tenant's quotas. */
export class Workshop {
  readonly deadline: number
  isAbandoned = false
  #bench: Bench | undefined

  constructor(
    private readonly parts: BuildParts,
    private readonly job: { key: ApiKey; template: string; build: string },
    private readonly say: (line: string) => void,
  ) {
    this.deadline = parts.clock.now() + limits.buildTime
  }

  /** The sandbox that is open, or else a new one. */
  async open(from: TemplateSpec, resources: Resources, hostPort?: number): Promise<Bench> {
    if (this.#bench) return this.#bench
    const { control, clock } = this.parts
    const { key, template, build } = this.job
    const { snapshot } = from
    const { id } = await control.lifecycle.create({
      tenant: key.tenant,
      template,
      snapshot,
      lifeMs: Math.max(0, Math.round(this.deadline - clock.now())),
      spec: {
        ...makeupOf(from),
        start: undefined,
        resources: snapshot?.memory ? from.resources : resources,
        metadata: { 'berth.build': build },
        onTimeout: 'kill',
        autoResume: false,
        ports: { isPrivate: true, https: [] },
        hostPort,
      },
    })
    const caller = { sandbox: id, token: await control.authority.issueToken(id, key.id) }
    this.#bench = { id, shell: new Shell(this.parts, caller, this.say) }
    const noted = await control.db.updateTable('builds').set({ sandbox: id }).where('id', '=', build).executeTakeFirst()
    if (noted.numUpdatedRows === 0n) throw new BerthError('not_found', 'the template has been deleted')
    if (this.isAbandoned) throw new BerthError('unavailable', 'the build was abandoned')
    return this.#bench
  }

  /** Fails the step that is under way, and any other that needs a sandbox. */
  abandon(): Promise<void> {
    this.isAbandoned = true
    return this.close()
  }

  /** If it cannot be killed now, its timeout does that. */
  async close(): Promise<void> {
    const bench = this.#bench
    this.#bench = undefined
    if (bench) await this.parts.control.lifecycle.kill(bench.id).catch(() => {})
  }
}
