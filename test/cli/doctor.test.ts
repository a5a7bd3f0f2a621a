import { afterAll, expect, test } from 'bun:test'
import { mkdtempSync, readdirSync, rmSync, symlinkSync } from 'node:fs'
import { tmpdir } from 'node:os'
import { join } from 'node:path'
import { BUN_FLAGS } from '../../src/wire/guest-layout.ts'
import { berth, expectMistake, launch } from '../support/cli.ts'

const folder = mkdtempSync(join(tmpdir(), 'berth-doctor-'))
afterAll(() => rmSync(folder, { recursive: true }))

const CLI = [process.execPath, ...BUN_FLAGS, join(import.meta.dir, '../../src/main/cli.ts')]
/** It keeps the right to read, as the checkout may lie where only root can. */
const AS_NOBODY = [
  ...['setpriv', '--reuid=65534', '--regid=65534', '--clear-groups'],
  ...['--inh-caps=+dac_read_search', '--ambient-caps=+dac_read_search'],
]

async function findings(run: ReturnType<typeof launch>) {
  const code = await run.exit
  const lines = (start: string) => run.output.split('\n').filter((line) => line.startsWith(start))
  return { code, ok: lines('ok'), missing: lines('MISSING'), toDo: lines('to do') }
}

/** An environment in which only these programs can be found. Those that this machine lacks do nothing. */
function withOnly(...tools: string[]) {
  const PATH = mkdtempSync(join(folder, 'path-'))
  for (const tool of tools) symlinkSync(Bun.which(tool) ?? '/bin/true', join(PATH, tool))
  return { env: { PATH } }
}

test('finds nothing missing as root, on a machine that runs sandboxes', async () => {
  const { code, ok, missing } = await findings(berth(['doctor']))
  expect([code, missing]).toEqual([0, []])
  for (const need of ['root', 'cgroups', 'namespaces']) expect(ok).toContain(`ok       ${need}`)
})

test('tells another user that root is missing, and nothing else', async () => {
  expect(await findings(launch([...AS_NOBODY, ...CLI, 'doctor']))).toMatchObject({
    code: 1,
    missing: ['MISSING  root: Berth makes namespaces and cgroups; run it with sudo'],
  })
})

test('`berth up` tells another user the same, and makes nothing', async () => {
  await expectMistake(launch([...AS_NOBODY, ...CLI, 'up', '--data-dir', join(folder, 'data')]), 'run it with sudo')
  expect(readdirSync(folder)).not.toContain('data')
})

test('names the package for each missing tool, and fails only if apt cannot install it', async () => {
  const withApt = await findings(launch([...CLI, 'doctor'], withOnly('unshare', 'true', 'apt-get')))
  expect([withApt.code, withApt.missing]).toEqual([0, []])
  expect(withApt.toDo).toContain('to do    mkfs.erofs: berth up will install the package erofs-utils')

  const without = await findings(launch([...CLI, 'doctor'], withOnly()))
  expect(without.code).toBe(1)
  expect(without.missing).toContain('MISSING  unshare: not installed; it is in the package util-linux')
  expect(without.missing).toContain('MISSING  mkfs.erofs: not installed; it is in the package erofs-utils')
})

test('tells root in a rootless container what it lacks', async () => {
  const { code, missing } = await findings(launch(['unshare', '--map-root-user', ...CLI, 'doctor']))
  expect(code).toBe(1)
  expect(missing).toContainEqual(expect.stringMatching(/a uid for each bridge: .*must be privileged, and not rootless/))
})

test('names the controllers that are missing without cgroups', async () => {
  const hidden = ['unshare', '--mount', 'sh', '-c', 'mount -t tmpfs none /sys/fs/cgroup && exec "$@"', 'sh']
  expect(await findings(launch([...hidden, ...CLI, 'doctor']))).toMatchObject({
    code: 1,
    missing: [expect.stringMatching(/^MISSING {2}cgroups: no .*memory.* controller under \/sys\/fs\/cgroup$/)],
  })
})
