import { basename, join } from 'node:path'
import { messageOf } from '../../common/errors.ts'
import type { DashboardFiles } from '../../edge/dashboard.ts'
import type { Child } from '../child.ts'
import { say } from '../output.ts'

const WEB = join(import.meta.dir, '../../../web')

async function bundleDashboard(): Promise<DashboardFiles> {
  const { outputs } = await Bun.build({
    entrypoints: [join(WEB, 'main.tsx')],
    minify: true,
    // Bun reads no tsconfig.json inside an installed package.
    jsx: { runtime: 'automatic', importSource: 'preact', development: false },
  })
  const files: DashboardFiles = { 'icon.svg': await Bun.file(join(WEB, 'icon.svg')).text() }
  for (const output of outputs) files[basename(output.path)] = await output.text()
  return files
}

/** Hands the dashboard to a control process, which may not read web/ itself. Call it once all else serves. */
export async function stageDashboard(control: Child<unknown>): Promise<void> {
  const dashboard = await bundleDashboard().catch((error) => {
    say(`The dashboard could not be built: ${messageOf(error.errors?.[0] ?? error)}`)
    return {}
  })
  await control.changeSecrets({ dashboard })
}
