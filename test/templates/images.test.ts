import { expect, test } from 'bun:test'
import { join } from 'node:path'
import { inEmptyNetwork } from '../support/egress-lab.ts'
import { installE2bCli } from './e2b-cli.ts'
import { rootLayer } from './images.ts'
import { registryCommand } from './registry.ts'

test('templates are built from images, against docker-registry in a network with no way out', async () => {
  for (const name of ['debian', 'busybox'] as const) await rootLayer(name)
  await registryCommand()
  await installE2bCli()
  const file = join(import.meta.dir, 'images.isolated.ts')
  const summary = await inEmptyNetwork([process.execPath, 'test', '--timeout=240000', file])
  expect(summary.join('\n')).toMatch(/^ *[1-9]\d* pass\n *0 fail/m)
}, 900_000)
