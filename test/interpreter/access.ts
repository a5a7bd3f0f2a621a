import { expect, test } from 'bun:test'
import { Sandbox } from '@e2b/code-interpreter'
import { until } from '../support/until.ts'
import type { Rig } from './interpreter.isolated.ts'

export const headersFor = (sandbox: Sandbox, token = sandbox.trafficAccessToken ?? '', port = 49_999) => ({
  'e2b-sandbox-id': sandbox.sandboxId,
  'e2b-sandbox-port': `${port}`,
  'e2b-traffic-access-token': token,
})

export function access({ sandbox, server, create }: Rig) {
  const status = async (headers: Record<string, string>) => (await fetch(`${server.url}/contexts`, { headers })).status

  test("the port needs this sandbox's token, by headers and by host name", async () => {
    expect(await status(headersFor(sandbox))).toBe(200)
    expect(await status(headersFor(sandbox, ''))).toBe(403)
    expect(await status({ host: sandbox.getHost(49_999) })).toBe(403)
  })

  test('other ports stay public', async () => {
    const web = await sandbox.commands.run('python3 -m http.server 8000', { background: true })
    await until(async () => (await status(headersFor(sandbox, '', 8000))) === 404)
    await web.kill()
  })

  test('a fork and a sandbox made from a snapshot are guarded too, each by its own token', async () => {
    const source = await create({ network: { allowPublicTraffic: true } })
    const { snapshotId } = await source.createSnapshot()
    const copies = [source, ...(await source.fork()), await Sandbox.create(snapshotId, server.client)] as Sandbox[]
    for (const copy of copies) {
      expect(await copy.listCodeContexts()).toMatchObject([{ language: 'python', cwd: '/home/user' }])
      for (const token of ['', sandbox.trafficAccessToken]) expect(await status(headersFor(copy, token))).toBe(403)
      await copy.kill()
    }
  })
}
