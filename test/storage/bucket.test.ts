import { afterAll, expect, test } from 'bun:test'
import { MiB } from '../../src/common/limits.ts'
import { certifyHost, generateAuthority } from '../../src/control/certificates.ts'
import { Bucket } from '../../src/storage/bucket.ts'
import { s3Settings } from '../../src/storage/s3-settings.ts'
import { until } from '../support/until.ts'
import { Scratch } from './subject.ts'

// What a healthy S3 server does not do on demand. The cluster tests have a real one.

let script: Response[] = []
let asked: string[] = []
const server = Bun.serve({
  hostname: '127.0.0.1',
  port: 0,
  fetch({ method, url }) {
    asked.push(`${method} ${url.slice(server.url.origin.length)}`)
    return script.shift() ?? new Response('unexpected', { status: 400 })
  },
})
afterAll(() => server.stop(true))

const keys = { AWS_ACCESS_KEY_ID: 'id', AWS_SECRET_ACCESS_KEY: 'secret' }
const env = { ...keys, AWS_ENDPOINT_URL: server.url.origin }
const bytes = Buffer.from('bytes')

function answering(...answers: Response[]): Bucket {
  ;[script, asked] = [answers, []]
  return new Bucket(s3Settings('s3://bucket/some/where', env))
}

const refusal = (status: number, code: string) => new Response(`<Error><Code>${code}</Code></Error>`, { status })
const listing = (inside: string) => new Response(`<ListBucketResult><Name>bucket</Name>${inside}</ListBucketResult>`)

test.each([
  ['bucket', env, '--store must be like s3://BUCKET'],
  ['s3://Bucket', env, '--store must be like'],
  ['s3://bucket/../other', env, '--store must be like'],
  ['s3://id:secret@bucket', env, '--store must be like'],
  ['s3://bucket', { ...env, AWS_ACCESS_KEY_ID: '' }, 'the store s3://bucket needs AWS_ACCESS_KEY_ID to be set'],
  ['s3://bucket', { ...env, AWS_SECRET_ACCESS_KEY: undefined }, 'needs AWS_SECRET_ACCESS_KEY'],
  ['s3://bucket', { ...env, AWS_ENDPOINT_URL: '127.0.0.1:9000' }, 'AWS_ENDPOINT_URL must be like'],
  ['s3://bucket', { ...env, AWS_ENDPOINT_URL_S3: 'http://id:secret@localhost' }, 'AWS_ENDPOINT_URL_S3 must be like'],
  ['s3://bucket', { ...env, AWS_REGION: 'us east' }, 'AWS_REGION must be like'],
  ['s3://bucket', { ...env, AWS_CA_BUNDLE: '/no/such/file' }, 'cannot read AWS_CA_BUNDLE'],
])('a bad setting is named (%#)', (store, env, message) => {
  expect(() => s3Settings(store, env)).toThrow(message)
})

test("without an endpoint, a bucket's address is AWS's for its region", () => {
  const urlOf = (store: string) => s3Settings(store, { ...keys, AWS_DEFAULT_REGION: 'eu-west-1' }).url
  expect(urlOf('s3://plain/')).toBe('https://plain.s3.eu-west-1.amazonaws.com/')
  expect(urlOf('s3://with.dots')).toBe('https://s3.eu-west-1.amazonaws.com/with.dots/')
})

test('a passing failure is tried again', async () => {
  const bucket = answering(refusal(503, 'SlowDown'), refusal(500, 'InternalError'), new Response(bytes))
  expect(await bucket.get('key')).toEqual(bytes)
  expect(asked).toEqual(Array(3).fill('GET /bucket/some/where/key'))
})

test.each([
  ["a proxy's 404", new Response('not found', { status: 404 }), 'answered 404'],
  ['a missing bucket', refusal(404, 'NoSuchBucket'), 'answered 404 NoSuchBucket; create the bucket'],
  ['a refusal', refusal(403, 'AccessDenied'), 'answered 403 AccessDenied; AWS_ACCESS_KEY_ID must be allowed'],
  ['a redirect', Response.redirect(`${server.url}elsewhere`, 307), 'answered 307'],
])('%s makes the store unavailable, and never a blob absent', async (_, answer, message) => {
  const failure = await answering(answer)
    .get('key')
    .catch((error) => error)
  expect(failure.code).toBe('unavailable')
  expect(failure.message).toStartWith(`the store s3://bucket/some/where at ${server.url.origin} ${message}`)
  expect(asked).toHaveLength(1)
})

test('a listing goes on past a page that is cut short to nothing', async () => {
  const bucket = answering(
    listing('<NextContinuationToken>a+b/c=</NextContinuationToken>'),
    listing('<Contents><Key>some/where/holds/123</Key></Contents>'),
  )
  expect(await bucket.list('holds', { limit: 1 })).toEqual(['123'])
  expect(asked[1]).toEndWith('continuation-token=a%2Bb%2Fc%3D')
})

test('a server that is not S3 is not taken for an empty bucket', async () => {
  await expect(answering(new Response('<html>Welcome</html>')).list('holds')).rejects.toThrow('check AWS_ENDPOINT_URL')
})

test('a store without conditional writes still keeps what a key has', async () => {
  const unsupported = () => refusal(501, 'NotImplemented')
  expect(await answering(unsupported(), new Response(bytes)).putIfAbsent('key', Buffer.from('new'))).toEqual(bytes)
  expect(await answering(unsupported(), refusal(404, 'NoSuchKey'), new Response()).putIfAbsent('key', bytes)).toBe(
    bytes,
  )
  expect(asked.map((request) => request.slice(0, 3))).toEqual(['PUT', 'GET', 'PUT'])
})

test('many uploads take turns, and when one fails those in line fail with it', async () => {
  const held: ((answer: Response) => void)[] = []
  using slow = Bun.serve({
    hostname: '127.0.0.1',
    port: 0,
    fetch: (request) => request.bytes().then(() => new Promise<Response>((answer) => held.push(answer))),
  })
  const bucket = new Bucket(s3Settings('s3://bucket', { ...keys, AWS_ENDPOINT_URL: slow.url.origin }))
  const uploads = Promise.allSettled(
    Array.from({ length: 30 }, (_, index) => bucket.put(`${index}`, Buffer.alloc(MiB))),
  )
  await until(() => held.length >= 16)
  held.shift()?.(new Response())
  await until(() => held.length >= 16)
  for (const answer of held) answer(refusal(403, 'AccessDenied'))
  expect((await uploads).filter(({ status }) => status === 'rejected')).toHaveLength(29)
  expect(held).toHaveLength(16)
})

test('a store behind a private CA is trusted through AWS_CA_BUNDLE, and not without it', async () => {
  using scratch = new Scratch()
  const authority = await generateAuthority('Berth test')
  using secure = Bun.serve({
    hostname: '127.0.0.1',
    port: 0,
    tls: await certifyHost(authority, 'localhost'),
    fetch: async (request) => new Response('', { headers: { etag: await request.text() } }),
  })
  const put = (more: object) => {
    const env = { ...keys, AWS_ENDPOINT_URL: `https://localhost:${secure.port}`, ...more }
    return new Bucket(s3Settings('s3://bucket', env)).put('key', bytes)
  }
  expect(await put({ AWS_CA_BUNDLE: `${scratch.folder({ ca: Buffer.from(authority.cert) })}/ca` })).toBe('bytes')
  await expect(put({})).rejects.toThrow(/cannot be reached: .*certificate/)
})
