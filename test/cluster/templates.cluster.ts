import { afterAll, expect, test } from 'bun:test'
import { Server } from '../support/server.ts'
import { until } from '../support/until.ts'
import { Workbench } from '../templates/workbench.ts'
import { useEmptyNetwork } from './support/direct.ts'
import { S3Server } from './support/s3.ts'

await useEmptyNetwork()
const s3 = await S3Server.start()
const server = new Server(['--store', s3.store])
Object.assign(server.env, s3.env)
const bench = new Workbench(await server.start())
afterAll(async () => {
  bench.close()
  await server.close().finally(() => s3.close())
})

test('a built image reaches another worker through the bucket, and leaves it with its last user', async () => {
  const bucket = s3.bucket()
  bench.write('note', 'copied')
  await bench.build(bench.template().fromBaseImage().copy('note', '/srv/'), 'noted')
  const sandbox = await bench.create('noted')
  await server.move(sandbox)
  expect(await sandbox.files.read('/srv/note')).toBe('copied')

  const [mark = ''] = await bucket.list('images')
  const parts = () => bucket.list(`artifacts/${mark.split('.')[1]}`)
  expect(await parts()).toContain('index.json')
  await sandbox.kill()
  for (const path of ['/templates/noted', '/berth/v1/build-cache']) await server.api('DELETE', path)
  await until(async () => (await bucket.list('images')).length === 0)
  expect(await parts()).toEqual([])
})
