import { expect, test } from 'bun:test'
import { sandboxIds } from '../../../src/cli/sandbox-ids.ts'
import { BerthClient } from '../../../src/client/client.ts'
import { crashRuntime } from '../../support/machine-state.ts'
import { expectRefusal, json, labelled, output, sandbox, server, start } from './fixture.ts'

export function managing() {
  test('a sandbox is created, moved, forked, paused, resumed, recovered and removed by a prefix, and `events` follows it', async () => {
    const made = await json('berth create --json --timeout 2h --memory-mib 512 -e KEPT=yes -m test=life')
    expect(made).toMatchObject({ state: 'running', memoryMiB: 512, metadata: { test: 'life' } })
    expect(Date.parse(made.endsAt) - Date.parse(made.startedAt)).toBeWithin(7_200_000, 7_500_000)
    const short = made.id.slice(0, 8)
    await using events = start(['events', '--follow', short])
    await events.prints(`Execution 1 is serving on ${made.execution.worker}.`)

    const other = made.execution.worker === 'w1' ? 'w2' : 'w1'
    expect(await output(`berth move ${short}`)).toBe(`${made.id} is running on ${other}, as execution 2\n`)
    const fork = (await output(`berth fork ${short}`)).trim()
    expect(await json(`berth pause --json ${short}`)).toMatchObject([{ state: 'paused' }])
    await expectRefusal(`berth exec ${short} true`, 125, new RegExp(`is paused\n.*berth resume ${made.id}`))
    expect(await output(`berth resume ${short} && berth exec ${fork} printenv KEPT`)).toBe(`${made.id}\nyes\n`)

    for (const guest of server.guests({ sandboxId: made.id })) await crashRuntime(guest)
    await events.prints('Lost execution 3')
    await expectRefusal(`berth exec ${short} true`, 125, new RegExp(`is lost: .*berth recover ${made.id}`))
    expect(await json(`berth recover --json ${short}`)).toMatchObject({ generation: 4, state: 'running' })

    await output('berth rm $(berth ls -q -m test=life)')
    expect([await labelled('life'), await events.exit]).toEqual([[], 0])
    const seen = events.output.match(/Execution [134] is serving|Paused|Lost|Ended/g)?.join()
    expect(seen).toMatch(
      /^Execution 1 is serving,(Paused,)+Execution 3 is serving,Lost,(Paused,)?Execution 4 is serving,Ended$/,
    )
    await expectRefusal(`berth rm ${short}`, 1, /was not found\n.*berth ls/)
  })

  test('a prefix of several IDs names none', async () => {
    const sandboxes = ['abc1', 'abc2'].map((id) => ({ id: id.padEnd(24, '0') }))
    using twins = Bun.serve({ hostname: '127.0.0.1', port: 0, fetch: () => Response.json({ sandboxes }) })
    const client = new BerthClient(twins.url.origin, 'key')
    expect(await sandboxIds(client, ['abc2'])).toEqual(['abc2'.padEnd(24, '0')])
    await expect(sandboxIds(client, ['abc'])).rejects.toThrow('abc begins the IDs of 2 sandboxes')
  })

  test("a sandbox's metadata reaches no terminal as control sequences, and reaches programs whole", async () => {
    const metadata = { 'k\x1b[2J': '\x9b1m\r\n\u202e\x7f' }
    const named = await server.create({ metadata })
    const [table, text] = await Promise.all([output('berth ls'), output('berth ls --json')])
    expect(table).toMatch(/^ID +TEMPLATE +STATE +WORKER.*\n\w{24} +base +running +w\d .* k\\u001b\[2J=/)
    expect(table + text).toMatch(/^[ -~\n]+$/)
    expect(JSON.parse(text)[0].metadata).toEqual(metadata)
    await named.kill()
  })

  test('a worker is drained and undrained', async () => {
    const idle = (await server.execution(sandbox)).worker === 'w1' ? 'w2' : 'w1'
    const shown = await output(`berth workers drain ${idle} && berth workers ls && berth workers undrain ${idle}`)
    expect(shown).toMatch(new RegExp(`^${idle} +draining +0/\\d+ .*^${idle} is ready\n$`, 'ms'))
  })

  test('a key is created, listed without its secret, and revoked', async () => {
    const key = (await output('berth keys create --tenant acme --name ci --scope read --expires-in 3d')).trim()
    const table = await output('berth keys ls --tenant acme')
    const [, keyId = ''] = /^(\w+) +acme +ci +read +\w+ ago +in 3d\n$/m.exec(table) ?? []
    expect(table).not.toContain(key)
    await expectRefusal('berth create', 1, /scope.*\n.*berth keys create/, { E2B_API_KEY: key })
    expect(await output(`berth keys revoke ${keyId.slice(0, 8)}`)).toBe(`${keyId}\n`)
    expect((await server.api('GET', '/berth/v1/key', undefined, key)).status).toBe(401)
  })
}
