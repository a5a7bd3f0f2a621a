import { mkdtempSync, readdirSync, rmSync } from 'node:fs'
import { tmpdir } from 'node:os'
import { join } from 'node:path'
import { stopSignal } from '../../src/cli/signals.ts'
import { messageOf } from '../../src/common/errors.ts'
import { run } from '../../src/common/run.ts'
import { setUpMachine } from '../support/machine-set-up.ts'
import { buildImages } from './support/kubernetes/image.ts'
import { APART } from './support/kubernetes/node.ts'
import { nodePrograms } from './support/kubernetes/programs.ts'
import { installPostgres } from './support/postgres.ts'
import { installS3 } from './support/s3.ts'

// npm run test:cluster [-- NAME...]
// Installs what the tests need while there is a network, and then runs each file in a namespace that has none.

const SUFFIX = '.cluster.ts'
const all = readdirSync(import.meta.dir).flatMap((file) => (file.endsWith(SUFFIX) ? file.replace(SUFFIX, '') : []))
const chosen = process.argv.length > 2 ? process.argv.slice(2) : all.sort()

async function runFile(name: string, wrapper: string[]): Promise<void> {
  const tests = [process.execPath, 'test', '--timeout=600000', join(import.meta.dir, name + SUFFIX)]
  const summary = await run([...wrapper, ...tests], console.log).catch(() => [])
  if (!/^ *[1-9]\d* pass\n *0 fail/m.test(summary.join('\n'))) throw new Error('its tests did not all pass')
}

async function onKubernetes(name: string): Promise<void> {
  const images = mkdtempSync(join(tmpdir(), 'berth-images-'))
  process.on('exit', () => rmSync(images, { recursive: true }))
  void stopSignal().then(() => process.exit(1))
  await nodePrograms()
  await buildImages(images)
  await runFile(name, [...APART, 'env', `BERTH_TEST_IMAGES=${images}`])
}

try {
  if (chosen.length === 0 || !chosen.every((name) => all.includes(name))) throw new Error(`choose among: ${all}`)
  await setUpMachine()
  await installPostgres()
  await installS3()
} catch (error) {
  console.error(`The cluster tests cannot run: ${messageOf(error)}`)
  process.exit(1)
}

const failures: string[] = []
for (const name of chosen) {
  await (name === 'kubernetes' ? onKubernetes(name) : runFile(name, ['unshare', '--net', '--'])).catch((error) =>
    failures.push(`${name}${SUFFIX} failed: ${messageOf(error)}`),
  )
}
console.log(failures.join('\n') || `Passed: ${chosen.join(', ')}`)
process.exit(failures.length > 0 ? 1 : 0)
