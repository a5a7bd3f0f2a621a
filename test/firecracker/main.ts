import { copyFileSync, mkdirSync, mkdtempSync, rmSync } from 'node:fs'
import { tmpdir } from 'node:os'
import { join } from 'node:path'
import { DataFolder } from '../../src/cli/data-folder.ts'
import { BuildCache } from '../../src/cli/setup/build-cache.ts'
import { buildFirecracker } from '../../src/cli/setup/firecracker-builds.ts'
import { findFirecracker } from '../../src/cli/setup/firecracker-programs.ts'
import { DEFAULT_BOOT_SECONDS, DEFAULT_CACHE_FOLDER, provision } from '../../src/cli/setup/provision.ts'
import { checkMachine, meet, tool } from '../../src/cli/setup/requirements.ts'
import { messageOf } from '../../src/common/errors.ts'
import { emulate } from '../emulated/machine.ts'
import { cacheRootLayer } from '../templates/images.ts'

// Runs the suites named, or all, against the real Firecracker: here if a guest boots here, or else under emulation.

const TEST = 'bin/bun test --timeout=3600000'
const SUITES = {
  contract: `unshare --net ${TEST} ./test/runtimes/contract.isolated.ts`,
  bridge: `${TEST} ./test/firecracker/bridge.firecracker.ts`,
  probe: `${TEST} ./test/firecracker/probe.firecracker.ts`,
  crossing: `${TEST} ./test/firecracker/crossing.firecracker.ts`,
  templates: `${TEST} ./test/firecracker/templates.firecracker.ts`,
  // The last test builds a template, which takes ten minutes under emulation.
  pool: `${TEST} ./test/lifecycle/pool.test.ts -t '^(?!.*start command)'`,
  protocol: `${TEST} ./test/protocol/{sudo,terminals,watches,commands,files}.test.ts`,
  limits: `${TEST} ./test/containment/resource-limits.test.ts`,
  // Emulated gVisor is too slow at starting processes for the shell's bomb, which `npm test` runs.
  'gvisor-limits': `BERTH_RUNTIME=gvisor ${TEST} ./test/containment/resource-limits.test.ts -t '^(?!.*shell fork bomb)'`,
}

const chosen = process.argv.length > 2 ? process.argv.slice(2) : Object.keys(SUITES)
const commands = chosen.map(
  (name) => `${SUITES[name] ?? fail(`the suites are ${Object.keys(SUITES).join(', ')}`)} || failed=1`,
)
const script = (variables: string) =>
  `export BERTH_RUNTIME=firecracker ${variables}\n${commands.join('\n')}\nexit $failed`

function fail(message: string): never {
  console.error(`Cannot test Firecracker: ${message}`)
  process.exit(1)
}

const { BERTH_CACHE_DIR: cacheDir = DEFAULT_CACHE_FOLDER, BERTH_FIRECRACKER: firecracker } = process.env
const options = { cacheDir, firecracker, bootSeconds: DEFAULT_BOOT_SECONDS }
const programs = await findFirecracker(options).catch((error) => fail(messageOf(error)))
await meet([...(await checkMachine()), tool('cpio', 'cpio')], console.log).catch((error) => fail(messageOf(error)))

const data = new DataFolder(mkdtempSync(join(tmpdir(), 'berth-setup-')))
try {
  data.prepare()
  if ((await provision(data, options, console.log)).runtimes[0] === 'firecracker') {
    process.exitCode = Bun.spawnSync(['bash', '-c', script('')], { stdio: ['ignore', 'inherit', 'inherit'] }).exitCode
  } else {
    console.log(`Testing Firecracker ${programs.version} in an emulated machine with nested KVM`)
    const { builds } = await provision(data, { ...options, runtime: 'gvisor' }, () => {})
    const bin = join(data.root, 'bin')
    mkdirSync(bin)
    for (const name of ['firecracker', 'jailer']) copyFileSync(programs[name], join(bin, name))
    const artifacts = [builds.bun, builds.image, builds.runtime]
    {
      using cache = await BuildCache.open(cacheDir, console.log)
      const { kernel } = await buildFirecracker(cache, programs, builds.agent, options, console.log)
      artifacts.push(kernel, await cacheRootLayer(cache, 'busybox'))
    }
    process.exitCode = await emulate({
      script: script('BERTH_FIRECRACKER=/job/bin BERTH_BOOT_SECONDS=600'),
      cacheDir,
      artifacts,
      folders: { bin },
    })
  }
} finally {
  rmSync(data.root, { recursive: true })
}
