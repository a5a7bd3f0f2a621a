import { afterAll, expect, test } from 'bun:test'
import { waitForPort } from 'e2b'
import { HOUR } from '../../src/common/limits.ts'
import { sh } from '../support/envd.ts'
import { Server } from '../support/server.ts'
import { imageArchive, rootLayer } from '../templates/images.ts'
import { Workbench } from '../templates/workbench.ts'

const server = await Server.start('--workers', '1', '--disk-mib', '256', '--max-disk-mib', '512')
const bench = new Workbench(server)
afterAll(() => server.close().finally(() => bench.close()))

async function restartWith(runtime: string): Promise<void> {
  await server.stop()
  server.env = { ...server.env, BERTH_RUNTIME: runtime }
  await server.start()
}

/** What a new sandbox's web server has at these paths. */
async function served(template: string, runtime: string, ...paths: string[]): Promise<string[]> {
  const sandbox = await bench.create(template, { timeoutMs: HOUR })
  expect((await server.execution(sandbox)).runtime).toBe(runtime)
  const pages = await sh(sandbox, paths.map((path) => `wget -qO- 127.0.0.1:8000/${path}`).join(';'), { timeoutMs: 0 })
  await sandbox.kill()
  return pages.trim().split('\n')
}

const START = 'head -c9 /dev/urandom | base64 > started; httpd -f -p 8000 -h /home/user'
let started = ''

test('a template is built from a busybox image in microVMs, which then start from its memory', async () => {
  await bench.upload('busybox', imageArchive([await rootLayer('busybox')]))
  bench.write('copied', 'copied\n')
  const steps = bench.template().fromImage('archive:busybox').copy('copied', '.').runCmd('echo ran > ran')
  await bench.build(steps.setStartCmd(START, waitForPort(8000)), 'small')
  const pages = await served('small', 'firecracker', 'copied', 'ran', 'started')
  started = pages[2]
  expect(pages).toEqual(['copied', 'ran', expect.stringMatching(/^.{12}$/)])
  expect(await served('small', 'firecracker', 'started')).toEqual([started])
})

test("gVisor boots Firecracker's image, and runs the start command itself", async () => {
  await restartWith('gvisor')
  const [ran, own] = await served('small', 'gvisor', 'ran', 'started')
  expect([ran, own.length, own === started]).toEqual(['ran', 12, false])
})

test("Firecracker boots gVisor's image", async () => {
  await bench.build(bench.template().fromImage('archive:busybox').runCmd('echo packed in gVisor > note'), 'other')
  await restartWith('firecracker')
  const sandbox = await bench.create('other', { timeoutMs: HOUR })
  expect((await server.execution(sandbox)).runtime).toBe('firecracker')
  expect(await sandbox.files.read('note')).toBe('packed in gVisor\n')
})
