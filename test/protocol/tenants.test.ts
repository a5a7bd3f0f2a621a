import { afterAll, describe, expect, test } from 'bun:test'
import { readdirSync, readFileSync } from 'node:fs'
import { join } from 'node:path'
import { Sandbox } from 'e2b'
import { hashApiKey } from '../../src/control/api-keys.ts'
import { envelope, RawClient, STREAM_TYPE } from '../support/envd.ts'
import { query } from '../support/postgres-client.ts'
import { Server } from '../support/server.ts'

const server = await Server.start('--workers', '1')

const newKey = async (tenant: string): Promise<{ id: string; key: string }> =>
  (await server.api('POST', '/berth/v1/keys', { tenant })).body

const [alice, bob] = [await newKey('alice'), await newKey('bob')]
const hers = await server.create({ apiKey: alice.key, timeoutMs: 3_600_000, metadata: { shared: 'label' } })
const his = await server.create({ apiKey: bob.key, timeoutMs: 3_600_000, metadata: { shared: 'label' } })
await Promise.all([hers.files.write('note', 'hers'), his.files.write('note', 'his')])
const snapshot = await hers.createSnapshot({ name: 'saved' })
afterAll(() => Promise.all([hers.kill(), his.kill()]).finally(() => server.close()))

describe('tenants', () => {
  test.each([
    ['GET', '/sandboxes/ID'],
    ['DELETE', '/sandboxes/ID'],
    ['GET', '/sandboxes/ID/metrics'],
    ['POST', '/v2/sandboxes/ID/connect'],
    ...['connect', 'resume', 'timeout', 'pause', 'fork', 'snapshots'].map((call) => ['POST', `/sandboxes/ID/${call}`]),
    ...['execution', 'events'].map((call) => ['GET', `/berth/v1/sandboxes/ID/${call}`]),
    ...['move', 'recover'].map((call) => ['POST', `/berth/v1/sandboxes/ID/${call}`]),
  ])("%s %s answers for another tenant's sandbox as for none, even to an operator", async (method, path) => {
    for (const key of [bob.key, server.key]) {
      const ask = async (id: string) =>
        JSON.stringify((await server.api(method, path.replace('ID', id), undefined, key)).body).replace(id, 'ID')
      const answer = await ask(hers.sandboxId)
      expect(answer).toContain('"code":404')
      expect(answer).toBe(await ask('a'.repeat(24)))
    }
  })

  test("lists hold only a tenant's own sandboxes and snapshots, whichever of its keys asks", async () => {
    const list = async (path: string, key: string) => (await server.api('GET', path, undefined, key)).body
    for (const path of ['/sandboxes', '/v2/sandboxes', '/v2/sandboxes?metadata=shared%3Dlabel']) {
      expect(await list(path, bob.key)).toMatchObject([{ sandboxID: his.sandboxId }])
      expect(await list(path, server.key)).toEqual([])
    }
    for (const query of ['', `?sandboxID=${hers.sandboxId}`, '?name=saved'])
      expect(await list(`/snapshots${query}`, bob.key)).toEqual([])
    expect(await list('/snapshots', (await newKey('alice')).key)).toMatchObject([{ snapshotID: snapshot.snapshotId }])
  })

  test("another tenant's snapshot cannot be found, started, recovered to or deleted", async () => {
    for (const name of [snapshot.snapshotId, 'saved']) {
      const answers = await Promise.all([
        server.api('GET', `/templates/aliases/${name}`, undefined, bob.key),
        server.api('POST', '/sandboxes', { templateID: name }, bob.key),
        server.api('POST', `/berth/v1/sandboxes/${his.sandboxId}/recover`, { snapshot: name }, bob.key),
        server.api('DELETE', `/templates/${name}`, undefined, bob.key),
      ])
      expect(answers.map(({ status }) => status)).toEqual([404, 404, 404, 404])
    }
    expect((await server.api('GET', '/templates/aliases/saved', undefined, alice.key)).status).toBe(200)
    expect((await server.api('DELETE', '/templates/base', undefined, bob.key)).status).toBe(403)
  })

  test("an idempotency key never yields another tenant's sandbox", async () => {
    const headers = { 'idempotency-key': 'same' }
    const made = await Promise.all([alice, bob].map(({ key }) => server.create({ apiKey: key, headers })))
    await Promise.all(made.map((sandbox) => sandbox.kill()))
    expect(made[0]?.sandboxId).not.toBe(made[1]?.sandboxId)
  })
})

describe('keys', () => {
  test.each([
    ['GET', '/workers'],
    ['POST', '/workers/w1/drain'],
    ['DELETE', '/workers/w1/drain'],
    ['POST', '/signing-keys/rotate'],
    ['GET', '/keys'],
    ['POST', '/keys'],
    ['DELETE', '/keys/any'],
  ])('%s %s is for operators only', async (method, path) => {
    const statusWith = async (key: string) => (await server.api(method, `/berth/v1${path}`, undefined, key)).status
    expect([await statusWith(bob.key), await statusWith('e2b_00'), await statusWith('')]).toEqual([403, 401, 401])
  })

  test('a key is shown once, and only its hash is stored', async () => {
    const folder = join(server.dataDir, 'control')
    const url = server.env.BERTH_DATABASE_URL
    const stored = url
      ? JSON.stringify(await query(url, "SELECT database_to_xml(true, false, '')::text"))
      : readdirSync(folder).reduce((all, name) => all + readFileSync(join(folder, name), 'latin1'), '')
    const shown = JSON.stringify((await server.api('GET', '/berth/v1/keys')).body) + server.output
    expect(shown).toContain(alice.id)
    for (const key of [alice.key, server.key]) {
      expect([stored.includes(hashApiKey(key)), stored.includes(key.slice(4))]).toEqual([true, false])
      expect(shown).not.toContain(key.slice(4))
    }
  })

  test("one sandbox's token, or none, opens nothing in another", async () => {
    const raw = new RawClient(server, hers)
    const start = envelope({ process: { cmd: 'touch', args: ['intruded'] } })
    // Its route is cached by now, which must not serve anyone else.
    expect(await hers.files.read('note')).toBe('hers')
    for (const token of [server.headersFor(his)['x-access-token'], alice.key, '']) {
      const headers = { 'x-access-token': token }
      const answers = await Promise.all([
        raw.send('GET', '/health', headers),
        raw.send('GET', '/files?path=note', headers),
        raw.send('POST', '/files?path=intruded', headers, 'x'),
        raw.call('filesystem.Filesystem/MakeDir', { path: 'intruded' }, headers),
        raw.send('POST', '/process.Process/Start', { ...STREAM_TYPE, ...headers }, start),
      ])
      expect(answers.map(({ status }) => status)).toEqual([401, 401, 401, 401, 401])
    }
    expect(await hers.files.exists('intruded')).toBe(false)
  })

  test("revoking a key ends it, its tokens and its signed URLs, and spares the tenant's other keys", async () => {
    const { id, key } = await newKey('alice')
    const connected = await Sandbox.connect(hers.sandboxId, { ...server.client, apiKey: key })
    const url = await connected.downloadUrl('note')
    expect((await server.api('DELETE', `/berth/v1/keys/${id}`)).status).toBe(204)
    expect((await server.api('GET', '/sandboxes', undefined, key)).status).toBe(401)
    expect((await new RawClient(server, connected).send('GET', '/health')).status).toBe(401)
    expect(await (await fetch(url)).json()).toEqual({ code: 401, message: expect.stringContaining('revoked') })
    expect(await hers.files.read('note')).toBe('hers')
  })
})

describe('signed URLs', () => {
  const textAt = async (url: string | URL, init?: RequestInit) => (await fetch(url, init)).text()
  const INVALID = JSON.stringify({ code: 401, message: 'invalid signature' })

  test('the signature alone finds the sandbox, to read or to write', async () => {
    expect(await textAt(await hers.downloadUrl('note'))).toBe('hers')
    expect(await textAt(await his.downloadUrl('note', { useSignatureExpiration: 600 }))).toBe('his')
    const path = 'a+b &é:%.txt'
    await fetch(await hers.uploadUrl(path, { user: 'root' }), { method: 'POST', body: 'sent' })
    expect(await textAt(await hers.downloadUrl(path, { user: 'root' }))).toBe('sent')
    const body = new FormData()
    body.append('file', new Blob(['named']), 'by-the-form')
    await fetch(await hers.uploadUrl(), { method: 'POST', body })
    expect(await hers.files.read('by-the-form')).toBe('named')
  })

  test.each([
    ['path', '/etc/shadow'],
    ['username', 'root'],
    ['signature_expiration', '99999999999'],
    ['signature', `v1_${'A'.repeat(43)}`],
    ['signature', ''],
  ])('a URL whose %s is changed to "%s" is refused', async (name, value) => {
    const url = new URL(await hers.downloadUrl('note', { useSignatureExpiration: 600 }))
    url.searchParams.set(name, value)
    expect(await textAt(url)).toBe(INVALID)
  })

  test('a URL to read cannot write, nor the other way round, nor serve another sandbox', async () => {
    expect(await textAt(await hers.downloadUrl('note'), { method: 'POST', body: 'x' })).toBe(INVALID)
    expect(await textAt(await hers.uploadUrl('note'))).toBe(INVALID)
    expect(await textAt(await his.downloadUrl('note'), { headers: { 'e2b-sandbox-id': hers.sandboxId } })).toBe(INVALID)
    expect((await fetch(`${server.url}/files?path=note`)).status).toBe(401)
  })

  test('a page of another origin can use one, and read why it was refused', async () => {
    const [url, headers] = [await hers.downloadUrl('note'), { origin: 'http://app.localhost' }]
    const answers = await Promise.all([
      fetch(url, { method: 'OPTIONS', headers }),
      fetch(url, { headers }),
      fetch(url, { method: 'POST', headers }),
    ])
    expect(answers.map(({ status, headers }) => `${status} ${headers.get('access-control-allow-origin')}`)).toEqual([
      '204 *',
      '200 *',
      '401 *',
    ])
  })

  test('an expired URL is refused in the words that clients expect, and cannot shed its expiry', async () => {
    const url = new URL(await hers.downloadUrl('note', { useSignatureExpiration: -10 }))
    expect(await (await fetch(url)).json()).toEqual({ code: 401, message: 'signature is already expired' })
    url.searchParams.delete('signature_expiration')
    expect(await textAt(url)).toBe(INVALID)
  })
})
