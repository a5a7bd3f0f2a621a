import { BerthError, hasCode } from '../common/errors.ts'
import type { ApiKey } from '../control/api-keys.ts'
import type { NewSandbox } from '../control/lifecycle/lifecycle.ts'
import { findByIdempotencyKey, type Sandbox } from '../control/store/sandboxes.ts'
import type { Template } from '../control/templates.ts'
import type { Resources } from '../wire/cluster-calls.ts'
import type { BuildParts } from './parts.ts'
import { CommandFailed, Shell } from './shell.ts'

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
  const { db, lifecycle, authority } = parts.control
  const { snapshot, start } = template
  const isSameSize = dimensions.every((name) => request.spec.resources[name] === template.resources[name])
  if (!start) {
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
  const caller = { sandbox: sandbox.id, token: await authority.issueToken(sandbox.id, key.id) }
  const shell = new Shell(parts, caller, () => {})
  try {
    await shell.script('firstStart')
  } catch (error) {
    if (error instanceof CommandFailed) return sandbox
    throw error
  }
  await shell.start(start, template.env).catch(async (error) => {
    await lifecycle.kill(sandbox.id).catch(() => {})
    throw error
  })
  return sandbox
}
