import { existsSync, readFileSync } from 'node:fs'
import { buildPaths, DEFAULT_USER } from '../wire/guest-layout.ts'

/** For callers that name no user or folder. An empty `workdir` is the user's home. */
export const templateDefaults = { user: DEFAULT_USER, workdir: '' }

/** They are in the image, so they follow a sandbox into every snapshot and copy. */
export function loadTemplateDefaults(): void {
  if (existsSync(buildPaths.defaults))
    Object.assign(templateDefaults, JSON.parse(readFileSync(buildPaths.defaults, 'utf8')))
}
