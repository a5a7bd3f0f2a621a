import { afterAll, expect, test } from 'bun:test'
import { existsSync, mkdirSync, mkdtempSync, rmSync, writeFileSync } from 'node:fs'
import { tmpdir } from 'node:os'
import { basename, join } from 'node:path'
import { writeNote } from '../../src/worker/machine/guest-folder.ts'
import { SandboxCgroups } from '../../src/worker/machine/sandbox-cgroups.ts'
import { berth, expectMistake, launch } from '../support/cli.ts'
import { BERTH, Server } from '../support/server.ts'

// What is decided before any boot. The programs here only say their version; the real ones are in test/firecracker.

const folder = mkdtempSync(join(tmpdir(), 'berth-choice-'))
afterAll(() => rmSync(folder, { recursive: true }))

function programs(versions: { firecracker?: string; jailer?: string }): string {
  const bin = mkdtempSync(join(folder, 'bin-'))
  for (const [name, version] of Object.entries(versions)) {
    const says = `${name[0].toUpperCase()}${name.slice(1)} v${version}`
    writeFileSync(join(bin, name), `#!/bin/sh\necho ${says}\n`, { mode: 0o755 })
  }
  return bin
}

const named = (bin: string) => ['--runtime', 'firecracker', '--firecracker', bin]
const up = (bin: string) => ['up', '--data-dir', join(folder, 'data'), '--port', '0', ...named(bin)]

test.each([
  [{}, 'there is no firecracker in'],
  [{ firecracker: '1.15.1' }, 'there is no jailer in'],
  [{ firecracker: '1.15.1', jailer: '1.16.1' }, 'is version 1.15.1, and its jailer 1.16.1'],
  [{ firecracker: '1.14.4', jailer: '1.14.4' }, 'is version 1.14.4, and Berth needs'],
  [{ firecracker: '1.16.0', jailer: '1.16.0' }, 'is version 1.16.0, and Berth needs'],
])('Firecracker, once named, is never swapped for gVisor: %j', (versions, why) =>
  expectMistake(berth(up(programs(versions))), why),
)

test('an unusable /dev/kvm is named', async () => {
  const hide =
    '[ ! -e /dev/kvm ] || { mount --bind /dev/kvm /dev/kvm && mount -o remount,bind,nodev /dev/kvm; }; exec "$@"'
  const bin = programs({ firecracker: '1.15.1', jailer: '1.15.1' })
  await expectMistake(launch(['unshare', '--mount', 'sh', '-ec', hide, '-', BERTH, ...up(bin)]), '/dev/kvm is unusable')
})

test('a worker removes the boot that a dead one left unfinished', async () => {
  const server = new Server(['--workers', '1'])
  const unfinished = join(server.dataDir, 'boots/booting')
  const cgroups = SandboxCgroups.named(basename(server.dataDir))
  cgroups.create({ cpus: 1, memoryMiB: 64, diskMiB: 1 })
  await using guest = launch([...cgroups.guest.entry, 'sh', '-c', 'echo up; exec sleep 600'])
  await guest.prints('up')
  mkdirSync(unfinished, { recursive: true })
  writeNote(unfinished, { cgroup: cgroups.guest.location })
  await server.start()
  const left = [unfinished, cgroups.guest.freezer.path].filter((path) => existsSync(path))
  await server.close()
  expect(left).toEqual([])
  expect(await guest.exit).toBe('SIGKILL')
})

test('with none named, the start and the doctor both say why it is gVisor, and the doctor fails only if named', async () => {
  const server = new Server(['--workers', '1'])
  server.env = { ...server.env, BERTH_RUNTIME: undefined, BERTH_FIRECRACKER: programs({}) }
  await (await server.start()).close()
  expect(server.output).toContain('Sandboxes run in gVisor, as Firecracker cannot: there is no firecracker in')
  const [free, bound] = [berth(['doctor'], { env: server.env }), berth(['doctor', ...named(programs({}))])]
  expect([await free.exit, await bound.exit]).toEqual([0, 1])
  expect(free.output).toContain('ok       runtime: gVisor, as Firecracker cannot run here: there is no firecracker in')
  expect(bound.output).toContain('MISSING  runtime: Firecracker cannot run here')
})
