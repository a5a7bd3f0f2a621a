import { BerthError, hasCode, messageOf } from '../common/errors.ts'
import { limits } from '../common/limits.ts'
import type { ApiKey } from '../control/api-keys.ts'
import type { NewSandbox } from '../control/lifecycle/lifecycle.ts'
import { findByIdempotencyKey, type Sandbox } from '../control/store/sandboxes.ts'
import type { Template } from '../control/templates.ts'
import type { Resources } from '../wire/cluster-calls.ts'
import type { BuildParts } from './parts.ts'
import { Shell } from './shell.ts'

const sizes = {
  cpus: ['CPUs', '--max-cpus'],
  memoryMiB: ['MiB of memory', '--max-memory-mib'],
  diskMiB: ['MiB of disk', '--max-disk-mib'],
}
const dimensions = Object.keys(sizes) as (keyof Resources)[]

/** The usual size, with what was asked for in its place. */
export function sized(usual: Resources, wanted: Partial<Resources>, most: Resources): Resources {
  const resources = { ...usual }
  for (const dimension of dimensions) {
    const [value = usual[dimension], [unit, flag]] = [wanted[dimension], sizes[dimension]]
    if (value > Math.max(most[dimension], usual[dimension]))
      throw new BerthError(
        'invalid_argument',
        `a sandbox can have ${most[dimension]} ${unit}, unless the operator raises ${flag}`,
      )
    resources[dimension] = value
  }
  return resources
}

/**
 * Memory is restored only at its own size, and by its own runtime. Where a template's cannot be, the sandbox boots
 * from the image and runs the start command itself.
 */
export async function createFrom(
  parts: BuildParts,
  key: ApiKey,
  template: Template,
  request: NewSandbox,
): Promise<Sandbox> {
  const { db, lifecycle } = parts.control
  const { snapshot } = template
  const isSameSize = dimensions.every((name) => request.spec.resources[name] === template.resources[name])
  if (template.kind === 'snapshot' || !snapshot) {
    if (snapshot?.memory && !isSameSize)
      throw new BerthError('invalid_argument', 'a snapshot with memory can be restored only at its own size')
    return lifecycle.create({ ...request, snapshot })
  }
  try {
    if (isSameSize) return await lifecycle.create({ ...request, snapshot })
  } catch (error) {
    if (!hasCode(error, 'snapshot_unusable')) throw error
  }
  // The sandbox of a repeated create is its user's by now, and must be neither started nor killed.
  const isRepeat = request.idempotencyKey && (await findByIdempotencyKey(db, request.tenant, request.idempotencyKey))
  const sandbox = await lifecycle.create(request)
  if (isRepeat) return sandbox
  await runStart(parts, key, sandbox).catch(async (error) => {
    await lifecycle.kill(sandbox.id).catch(() => {})
    throw error
  })
  return sandbox
}

/**
 * A sandbox that has booted from a saved disk has lost what its start command ran. Its owner must still get at its
 * files, so a command that fails or is slow only leaves a note on the timeline.
 */
export async function restartIfBooted(parts: BuildParts, key: ApiKey, sandbox: Sandbox): Promise<void> {
  const { phase, snapshot } = sandbox.state
  if (phase.name !== 'running' || !snapshot || snapshot.memory) return
  await runStart(parts, key, sandbox, limits.readinessAtResume).catch((error) =>
    parts.control.timeline.note(sandbox.id, 'start_failed', { message: messageOf(error) }),
  )
}

/** At most once for each boot. */
async function runStart(parts: BuildParts, key: ApiKey, { id, spec }: Sandbox, patience?: number): Promise<void> {
  if (!spec.start) return
  const shell = new Shell(parts, { sandbox: id, token: await parts.control.authority.issueToken(id, key.id) }, () => {})
  if (await shell.script('firstStart')) await shell.start(spec.start, spec.env, patience)
}
