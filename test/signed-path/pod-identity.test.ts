import { afterAll, expect, test } from 'bun:test'
import { mkdtempSync, rmSync, writeFileSync } from 'node:fs'
import { tmpdir } from 'node:os'
import { join } from 'node:path'
import { certifyHost, generateAuthority } from '../../src/control/certificates.ts'
import { podReviewer } from '../../src/control/pod-identity.ts'

const folder = mkdtempSync(join(tmpdir(), 'berth-account-'))
const authority = await generateAuthority('Cluster')
writeFileSync(join(folder, 'ca.crt'), authority.cert)
writeFileSync(join(folder, 'token'), 'own')

let answer: () => Response
const server = Bun.serve({
  hostname: 'localhost',
  port: 0,
  tls: await certifyHost(authority, 'localhost'),
  fetch: () => answer(),
})
Object.assign(process.env, { KUBERNETES_SERVICE_HOST: 'localhost', KUBERNETES_SERVICE_PORT: server.port })
afterAll(async () => {
  delete process.env.KUBERNETES_SERVICE_HOST
  delete process.env.KUBERNETES_SERVICE_PORT
  await server.stop(true)
  rmSync(folder, { recursive: true })
})

const review = podReviewer('berth:worker', folder)
const extra = { 'authentication.kubernetes.io/pod-name': ['w-0'], 'authentication.kubernetes.io/pod-uid': ['u-1'] }
const user = { username: 'system:serviceaccount:berth:worker', extra }
const good = { authenticated: true, audiences: ['berth'], user }
const failure = (code: string, words: string) => ({ code, message: expect.stringContaining(words) })

test("a token of the workers' account names its pod", async () => {
  answer = () => Response.json({ status: good })
  expect(await review('token')).toEqual({ name: 'w-0', uid: 'u-1' })
})

test.each([
  ['has expired', { authenticated: undefined, error: 'token has expired' }],
  ['is not for the audience', { audiences: undefined }],
  ['is that of', { user: { ...user, username: 'system:serviceaccount:other:worker' } }],
  ['is not bound to a pod', { user: { username: user.username } }],
])('a token is refused with "%s"', async (why, change) => {
  answer = () => Response.json({ status: { ...good, ...change } })
  await expect(review('token')).rejects.toMatchObject(failure('unauthenticated', why))
})

test('an API server that will not answer, or that another CA certified, says nothing of the token', async () => {
  answer = () => new Response('cannot create tokenreviews', { status: 403 })
  await expect(review('token')).rejects.toMatchObject(failure('unavailable', 'cannot create tokenreviews'))
  answer = () => Response.json({ status: good })
  writeFileSync(join(folder, 'ca.crt'), (await generateAuthority('Another')).cert)
  await expect(review('token')).rejects.toMatchObject(failure('unavailable', 'certificate'))
})
