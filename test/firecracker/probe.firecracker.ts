import { afterAll, expect, test } from 'bun:test'
import { execFileSync } from 'node:child_process'
import { existsSync, mkdtempSync, readdirSync, rmSync, writeFileSync } from 'node:fs'
import { tmpdir } from 'node:os'
import { dirname, join } from 'node:path'
import { locateCgroup } from '../../src/linux/cgroup.ts'
import { berth } from '../support/cli.ts'
import { pathsIn } from '../support/machine-state.ts'
import { Server } from '../support/server.ts'
import { until } from '../support/until.ts'

const folder = mkdtempSync(join(tmpdir(), 'berth-probe-'))
afterAll(() => rmSync(folder, { recursive: true }))

const unnamed = { ...process.env, BERTH_RUNTIME: undefined }
const cgroups = () =>
  readdirSync(dirname(locateCgroup('any').folders.memory)).filter((name) => name.startsWith('berth-'))

/** An initramfs whose init replaces Berth's. */
function withInit(script: string): string {
  const contents = mkdtempSync(join(folder, 'initramfs-'))
  writeFileSync(join(contents, 'init'), `#!/busybox sh\n${script}\n`, { mode: 0o755 })
  writeFileSync(
    `${contents}.cpio`,
    execFileSync('cpio', ['-o', '-H', 'newc', '--quiet'], { cwd: contents, input: 'init' }),
  )
  return `${contents}.cpio`
}

async function startAndStop(env: object): Promise<string> {
  const server = new Server(['--workers', '1'])
  server.env = env
  await server.start()
  expect(pathsIn(server, 'run/probe')).toEqual([])
  await server.close()
  return server.output
}

test('a guest that never boots gives gVisor at the deadline, with the reason, once, and leaves nothing', async () => {
  const before = cgroups()
  const env = { ...unnamed, BERTH_GUEST_INITRAMFS: withInit('exec /busybox sleep 100000'), BERTH_BOOT_SECONDS: '5' }
  const why = "the guest did not boot: the virtual machine's agent did not answer within 5 s"
  const [first, second] = [await startAndStop(env), await startAndStop(env)]
  for (const output of [first, second])
    expect(output).toContain(`Sandboxes run in gVisor, as Firecracker cannot: ${why}`)
  expect([first, second].map((output) => output.includes('Trying whether'))).toEqual([true, false])
  const doctor = berth(['doctor'], { env })
  await doctor.exit
  expect(doctor.output).toContain(why)
  expect(cgroups()).toEqual(before)
})

test('Ctrl-C during the probe leaves no guest and no verdict', async () => {
  const [before, data] = [cgroups(), join(folder, 'interrupted')]
  const guest = ['--guest-initramfs', withInit('exec /busybox sleep 100000'), '--boot-seconds', '600']
  await using run = berth(['up', '--data-dir', data, '--port', '0', ...guest], { env: unnamed })
  await until(() => run.output.includes('Trying whether'))
  await until(() => pathsIn({ dataDir: data }, 'run/probe/**/initramfs').length > 0)
  process.kill(-run.pid, 'SIGINT')
  expect(await run.exit).toBe('SIGINT')
  expect([cgroups(), existsSync(join(data, 'run/probe'))]).toEqual([before, false])
  const doctor = berth(['doctor', ...guest], { env: unnamed })
  await doctor.exit
  expect(doctor.output).toContain('berth up will try whether')
})

test('a guest whose kernel panics fails a start that named Firecracker, and quotes the panic', async () => {
  const flags = ['--data-dir', join(folder, 'data'), '--port', '0', '--guest-initramfs', withInit('exit 3')]
  await using run = berth(['up', '--runtime', 'firecracker', ...flags])
  expect(await run.exit).toBe(1)
  expect(run.output).toMatch(
    /Firecracker cannot run here: the guest did not boot: .*Kernel panic - not syncing: Attempted to kill init/,
  )
})

test('a guest that boots gives Firecracker, and the doctor remembers', async () => {
  expect(await startAndStop(unnamed)).toContain('Sandboxes run in Firecracker 1.')
  const doctor = berth(['doctor'], { env: unnamed })
  await doctor.exit
  expect(doctor.output).toMatch(/ok +runtime: Firecracker [\d.]+, which has booted a guest here/)
})
