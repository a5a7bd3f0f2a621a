import { expect, test } from 'bun:test'
import { until } from '../support/until.ts'
import type { Rig } from './interpreter.isolated.ts'

export function building({ server, index, create, firstUse }: Rig) {
  const listed = async () => (await server.api('GET', '/templates')).body.find((template) => !template.public)

  test('a default client hears how far the first build is, and how to follow it, before its timeout', async () => {
    expect(firstUse.message).toMatch(/being built.*step 1 of 2.*berth templates logs code-interpreter-v1/)
    expect(await listed()).toMatchObject({ buildCount: 1, buildStatus: 'ready' })
  })

  test('another recipe is built behind the old build, which serves until then', async () => {
    const { buildID } = await listed()
    await server.stop()
    server.flags.push('--pip-index-url', 'http://b.test/simple')
    await server.start()
    const { promise, resolve } = Promise.withResolvers()
    index.opened = promise
    const old = await Promise.all([create(), create()])
    expect((await old[0].runCode('1+1')).text).toBe('2')
    expect(await listed()).toMatchObject({ buildID, buildCount: 2 })

    resolve(undefined)
    await until(async () => (await listed()).buildID !== buildID, { ms: 400_000 })
    expect((await (await create()).runCode('1+1')).text).toBe('2')
    expect(await listed()).toMatchObject({ buildCount: 2, buildStatus: 'ready' })
  }, 600_000)
}
