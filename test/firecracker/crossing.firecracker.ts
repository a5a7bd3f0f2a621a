import { afterAll, expect, test } from 'bun:test'
import type { Sandbox } from 'e2b'
import { HOUR } from '../../src/common/limits.ts'
import { sh } from '../support/envd.ts'
import { Server } from '../support/server.ts'
import { Witness } from '../support/witness.ts'

// One installation, started with one runtime and then with the other.

const server = new Server(['--workers', '1', '--cpus', '2'])
afterAll(() => server.close())

async function restartWith(runtime: string | undefined): Promise<void> {
  await server.stop()
  server.env = { ...server.env, BERTH_RUNTIME: runtime }
  await server.start()
}

await restartWith('gvisor')
const [traveller, native] = [await server.create(), await server.create()]
const witness = await Witness.start(native)
const asRoot = (script: string) => sh(traveller, script, { user: 'root', timeoutMs: 0 })

const FOLDERS = '/etc/apt /etc/skel /etc/issue* /usr/share/common-licenses /usr/share/base-files /opt'
const CONTENTS = `{ find ${FOLDERS} -printf '%p %y %m %U %l\\n' -type f -printf '%p %n\\n' -exec md5sum {} + || :; } 2>&1 | sort`

async function resume(sandbox: Sandbox, runtime: string): Promise<void> {
  await sandbox.connect({ timeoutMs: HOUR })
  expect((await server.execution(sandbox)).runtime).toBe(runtime)
}

/** The same kinds of change to the image, in whichever runtime it has now. Returns what it must then hold. */
async function changeAndPause(folders: { renamed: string; replaced: string }, file: string): Promise<string> {
  const to = `/opt/${folders.renamed.split('/').at(-1)}`
  await traveller.files.rename(folders.renamed, to)
  await asRoot(`set -e; rm $(find ${to} -type f | head -1); echo new >${to}/new; ln ${to}/new ${to}/link; ln -s new ${to}/sym
    rm -r ${folders.replaced}; mkdir ${folders.replaced}; echo only >${folders.replaced}/only; rm ${file}
    mkdir ${to}.fresh; touch ${to}.fresh/brief; rm ${to}.fresh/brief`)
  const contents = await asRoot(CONTENTS)
  expect(contents).toContain(`${to}/link`)
  await traveller.pause({ keepMemory: false })
  return contents
}

test("gVisor's disk starts in Firecracker, and a worker that chose Firecracker resumes gVisor's memory", async () => {
  const folders = { renamed: '/usr/share/common-licenses', replaced: '/etc/skel' }
  const contents = await changeAndPause(folders, '/etc/issue')
  await restartWith(undefined)
  await resume(traveller, 'firecracker')
  expect(await asRoot(CONTENTS)).toBe(contents)
  await resume(native, 'gvisor')
  await witness.step()
  await native.kill()
})

test("Firecracker's disk starts in gVisor, and its memory is refused there with the reason, and kept", async () => {
  const folders = { renamed: '/usr/share/base-files', replaced: '/etc/apt/apt.conf.d' }
  const contents = await changeAndPause(folders, '/etc/issue.net')
  const machine = await server.create()
  await restartWith('gvisor')
  await resume(traveller, 'gvisor')
  expect(await asRoot(CONTENTS)).toBe(contents)
  const answer = await server.api('POST', `/sandboxes/${machine.sandboxId}/connect`, {})
  expect(answer.body).toMatchObject({ code: 422, message: expect.stringContaining('firecracker') })
  expect((await machine.getInfo()).state).toBe('paused')
})
