import assert from 'node:assert/strict'
import { randomBytes } from 'node:crypto'
import { encodeEnvelope } from '@connectrpc/connect/protocol'
import type { Sandbox } from 'e2b'
import { KiB, MiB } from '../src/common/limits.ts'
import { CONNECTIONS, LARGE_MIB, type Row, repeat, requestRate, summarize, timed, transferRate } from './report.ts'
import { bytesIn, create, headersFor, send, type Target } from './target.ts'

// Measures that need nothing but E2B's protocol. Each checks its result, so that a failure cannot pass for speed.

const BLOCK = randomBytes(MiB)
const BOUNDARY = 'benchmark-boundary'

function* blocks(count: number): Generator<Buffer> {
  for (let sent = 0; sent < count; sent++) yield BLOCK
}

function* asMultipart(body: Iterable<Buffer>): Generator<Buffer> {
  yield Buffer.from(`--${BOUNDARY}\r\ncontent-disposition: form-data; name="file"; filename="large"\r\n\r\n`)
  yield* body
  yield Buffer.from(`\r\n--${BOUNDARY}--\r\n`)
}

export async function upload(target: Target, sandbox: Sandbox, mebibytes: number, { multipart = false } = {}) {
  const body = multipart
    ? { type: `multipart/form-data; boundary=${BOUNDARY}`, body: asMultipart(blocks(mebibytes)) }
    : { type: 'application/octet-stream', body: blocks(mebibytes) }
  await bytesIn(await send(target, sandbox, '/files?path=large', body))
  assert.equal((await sandbox.files.getInfo('large')).size, mebibytes * MiB)
}

export async function download(target: Target, sandbox: Sandbox, mebibytes: number) {
  assert.equal(await bytesIn(await send(target, sandbox, '/files?path=large')), mebibytes * MiB)
}

async function printLarge(target: Target, sandbox: Sandbox) {
  const start = JSON.stringify({ process: { cmd: '/bin/cat', args: ['/home/user/large'] }, stdin: false })
  const body = { type: 'application/connect+json', body: [encodeEnvelope(0, Buffer.from(start))] }
  assert.ok((await bytesIn(await send(target, sandbox, '/process.Process/Start', body))) > (LARGE_MIB * MiB * 4) / 3)
}

async function readSmall(target: Target, sandbox: Sandbox) {
  const response = await fetch(`${target.sandboxUrl}/files?path=small`, { headers: headersFor(sandbox) })
  assert.equal((await response.arrayBuffer()).byteLength, KiB)
}

const echo = async (sandbox: Sandbox) => assert.equal((await sandbox.commands.run('echo hello')).stdout, 'hello\n')

export async function* publicApi(target: Target): AsyncGenerator<Row> {
  const firstCommand = async () => {
    const start = performance.now()
    const sandbox = await create(target)
    await echo(sandbox)
    const took = performance.now() - start
    await sandbox.kill()
    return took
  }
  yield summarize("create, to a first command's result", 'ms', await repeat(15, firstCommand))

  const sandbox = await create(target)
  try {
    const small = 'x'.repeat(KiB)
    yield await timed('a short command', 100, () => echo(sandbox))
    yield await timed('write 1 KiB', 1000, () => sandbox.files.write('small', small))
    yield await timed('read 1 KiB', 1000, async () => assert.equal(await sandbox.files.read('small'), small))
    yield await requestRate(`read 1 KiB, ${CONNECTIONS} connections`, () => readSmall(target, sandbox))

    const files = Array.from({ length: 10_000 }, (_, index) => ({ path: `many/${index % 100}/${index}`, data: small }))
    yield await timed('write 10,000 files in one call', 3, () => sandbox.files.write(files))
    yield await timed('list them', 3, async () =>
      assert.equal((await sandbox.files.list('many', { depth: 2 })).length, 10_100),
    )

    yield await transferRate(`write ${LARGE_MIB} MiB`, () => upload(target, sandbox, LARGE_MIB))
    yield await transferRate(`write ${LARGE_MIB} MiB, multipart`, () =>
      upload(target, sandbox, LARGE_MIB, { multipart: true }),
    )
    yield await transferRate(`read ${LARGE_MIB} MiB`, () => download(target, sandbox, LARGE_MIB))
    yield await transferRate(`a command printing ${LARGE_MIB} MiB`, () => printLarge(target, sandbox))
  } finally {
    await sandbox.kill()
  }
}
