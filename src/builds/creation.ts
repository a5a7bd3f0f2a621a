import { BerthError, hasCode } from '../common/errors.ts'
import type { ApiKey } from '../control/api-keys.ts'
import type { NewSandbox } from '../control/lifecycle/lifecycle.ts'
import type { Sandbox } from '../control/store/sandboxes.ts'
import type { Template } from '../control/templates.ts'
import type { Resources } from '../wire/cluster-calls.ts'
import type { BuildParts } from './parts.ts'
import { contextOf } from './recipe.ts'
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
  const { lifecycle, authority } = parts.control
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
  const sandbox = await lifecycle.create(request)
  try {
    const shell = new Shell(
      parts,
      { sandbox: sandbox.id, token: await authority.issueToken(sandbox.id, key.id) },
      () => {},
    )
    const isFirst = await shell.script('firstStart').then(
      () => true,
      (error) => (error instanceof CommandFailed ? false : Promise.reject(error)),
    )
    await shell.start(isFirst ? start : { ...start, command: undefined }, contextOf(template))
    return sandbox
  } catch (error) {
    await lifecycle.kill(sandbox.id).catch(() => {})
    throw error
  }
}
