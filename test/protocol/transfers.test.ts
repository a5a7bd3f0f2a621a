import { afterAll, expect, test } from 'bun:test'
import { createHash, randomBytes } from 'node:crypto'
import { once } from 'node:events'
import { readFileSync } from 'node:fs'
import { gunzipSync, gzipSync } from 'node:zlib'
import { KiB, MiB } from '../../src/common/limits.ts'
import { agentMemoryMiB, answerTo, failure, RawClient, responseTo, sh, sha256 } from '../support/envd.ts'
import { Server } from '../support/server.ts'
import { until } from '../support/until.ts'

const server = await Server.start('--workers', '1')
afterAll(() => server.close())
const sandbox = await server.create({ timeoutMs: 3_600_000 })
const { files } = sandbox
const raw = new RawClient(server, sandbox)

const hashInside = async (path: string) => (await sh(sandbox, `sha256sum ${path}`)).slice(0, 64)
const edgeMemoryMiB = () =>
  Number(/VmRSS:\s*(\d+)/.exec(readFileSync(`/proc/${server.pidOf('control')}/status`, 'utf8'))?.[1]) / 1024

/** How far the agent's and the edge's memory rise while `work` runs. */
async function growthMiB(work: () => Promise<void>): Promise<number[]> {
  const measure = async () => [await agentMemoryMiB(sandbox), edgeMemoryMiB()]
  const before = await measure()
  let growth = [0, 0]
  let isDone = false
  const watch = until(async () => {
    growth = (await measure()).map((now, index) => Math.max(growth[index] ?? 0, now - (before[index] ?? 0)))
    return isDone
  })
  await work().finally(() => (isDone = true))
  await watch
  return growth
}

test.each([0, 1, 64 * KiB - 1, 64 * KiB, 64 * KiB + 1, 120_000, 256 * KiB, MiB + 1])(
  '%d random bytes are whole inside as soon as the upload is answered, and come back the same',
  async (size) => {
    const ways = { form: {}, plain: { useOctetStream: true }, zipped: { gzip: true } }
    const bytes = new Uint8Array(randomBytes(size))
    for (const [path, options] of Object.entries(ways)) await files.write(path, bytes.buffer, options)
    expect((await sh(sandbox, 'sha256sum form plain zipped')).match(/\w{64}/g)).toEqual(Array(3).fill(sha256(bytes)))
    for (const gzip of [false, true])
      expect(sha256(await files.read('form', { format: 'bytes', gzip }))).toBe(sha256(bytes))
  },
)

test('128 MiB go up, and come down to a slow reader, while the agent and the edge stay small', async () => {
  const [sent, received] = [createHash('sha256'), createHash('sha256')]
  const growth = await growthMiB(async () => {
    const upload = raw.begin('POST', '/files?path=big')
    for (let count = 0; count < 128; count++) {
      const bytes = randomBytes(MiB)
      sent.update(bytes)
      if (!upload.write(bytes)) await once(upload, 'drain')
    }
    expect((await answerTo(upload.end())).status).toBe(200)
    let unpaid = 0
    for await (const bytes of await responseTo(raw.begin('GET', '/files?path=big').end())) {
      received.update(bytes)
      for (unpaid += bytes.length; unpaid >= MiB; unpaid -= MiB) await Bun.sleep(20)
    }
  })
  expect([await hashInside('big'), received.digest('hex')]).toEqual(Array(2).fill(sent.digest('hex')))
  for (const rise of growth) expect(rise).toBeLessThan(100)
  await files.remove('big')
})

test('an upload of many small files goes no faster than the sandbox takes them', async () => {
  const runtime = server.guests(sandbox)[0]?.guest.processes.runtime.pid as number
  const upload = raw.begin('POST', '/files', { 'content-type': 'multipart/form-data; boundary=b' })
  const part = `--b\r\ncontent-disposition: form-data; name="file"; filename="/dev/null"\r\n\r\n${'x'.repeat(128 * KiB)}\r\n`
  let parts = 0
  process.kill(runtime, 'SIGSTOP')
  try {
    const isTaken = () => Promise.race([once(upload, 'drain').then(() => true), Bun.sleep(1000)])
    while (++parts < 512 && (upload.write(part) || (await isTaken())));
  } finally {
    process.kill(runtime, 'SIGCONT')
  }
  expect(parts).toBeLessThan(512)
  expect((await answerTo(upload.end('--b--\r\n'))).body).toHaveLength(parts)
})

test.each([
  ['bytes=2-4', 206, '234', 'bytes 2-4/10'],
  ['bytes=7-', 206, '789', 'bytes 7-9/10'],
  ['bytes=-2', 206, '89', 'bytes 8-9/10'],
  ['bytes=-99', 206, '0123456789', 'bytes 0-9/10'],
  ['bytes=8-99', 206, '89', 'bytes 8-9/10'],
  ['bytes=10-', 416, '', 'bytes */10'],
  ['bytes=4-2', 200, '0123456789', undefined],
  ['bytes=0-1,4-5', 200, '0123456789', undefined],
])('the range %s of ten bytes answers %d', async (range, status, text, contentRange) => {
  await files.write('digits', '0123456789')
  const answer = await raw.send('GET', '/files?path=digits', { range })
  expect([answer.status, `${answer.bytes}`, answer.headers['content-range']]).toEqual([status, text, contentRange])
})

test('a download is compressed only when gzip alone is asked for', async () => {
  const text = 'again '.repeat(100_000)
  await files.write('wordy', text)
  const zipped = await raw.send('GET', '/files?path=wordy', { 'accept-encoding': 'gzip' })
  expect([zipped.headers['content-encoding'], sha256(gunzipSync(zipped.bytes))]).toEqual(['gzip', sha256(text)])
  const plain = await raw.send('GET', '/files?path=wordy', { 'accept-encoding': 'gzip, deflate, br' })
  expect(sha256(plain.bytes)).toBe(sha256(text))
})

test('a multipart upload can be compressed, and its other fields are passed over', async () => {
  const form = new FormData()
  form.append('note', 'not a file')
  form.append('file', new Blob(['content']), 'formed')
  const request = new Response(form)
  const headers = { 'content-type': `${request.headers.get('content-type')}`, 'content-encoding': 'gzip' }
  const answer = await raw.send('POST', '/files', headers, gzipSync(await request.arrayBuffer()))
  expect(answer.body).toEqual([{ name: 'formed', path: '/home/user/formed', type: 'file' }])
  expect(await files.read('formed')).toBe('content')
})

test("a downloaded page cannot run with the API's origin", async () => {
  await files.write('pagé.html', '<p>')
  expect((await raw.send('GET', '/files?path=pag%C3%A9.html')).headers).toMatchObject({
    'content-type': 'text/html; charset=utf-8',
    'content-disposition': "inline; filename*=utf-8''pag%C3%A9.html",
    'content-security-policy': 'sandbox',
  })
})

test.each(['identity', 'gzip'])('a file that shrinks under its %s download fails that download', async (encoding) => {
  await sh(sandbox, 'head -c 48M /dev/urandom >shrinking')
  const response = await responseTo(raw.begin('GET', '/files?path=shrinking', { 'accept-encoding': encoding }).end())
  await sh(sandbox, ': >shrinking')
  expect(await failure(Array.fromAsync(response))).toMatchObject({ code: 'ECONNRESET' })
})
