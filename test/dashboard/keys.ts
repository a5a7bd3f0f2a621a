import { describe, expect, test } from 'bun:test'
import { newKey } from '../support/tenants.ts'
import { until } from '../support/until.ts'
import { context, server, Tab } from './rig.ts'

describe('keys', () => {
  test('the sign-in page takes only a real key, and keeps it in this tab alone until it signs out', async () => {
    await using tab = await Tab.open('/')
    const { page } = tab
    const signIn = (key: string) =>
      page
        .getByLabel('API key')
        .fill(key)
        .then(() => page.keyboard.press('Enter'))
    const stored = () => page.evaluate('[Object.values(sessionStorage), localStorage.length]')
    tab.expectErrors(/status of 401/)
    await signIn(`e2b_${'0'.repeat(40)}`)
    await tab.sees('does not know that key')
    await signIn(` ${server.key} `)
    await tab.sees('Workers')
    await page.reload()
    await tab.sees('Workers')
    expect([await stored(), await context.cookies()]).toEqual([[[server.key], 0], []])
    await tab.button('Sign out').click()
    await tab.sees('Sign in to Berth')
    expect(await stored()).toEqual([[], 0])
  })

  test('a key in the address leaves it, gets what its scopes allow, and is signed out once revoked', async () => {
    const [owner, reader] = [await newKey(server, 'acme'), await newKey(server, 'acme', { scopes: ['read'] })]
    const sandbox = await server.create({ apiKey: owner.key, metadata: { name: 'theirs' } })
    await using tab = await Tab.open(`/dashboard/#key=${reader.key}`)
    const { page } = tab
    const buttons = () => page.locator('.button').allInnerTexts()
    await tab.sees('theirs')
    expect(page.url()).toBe(`${server.url}/dashboard/`)
    expect(await buttons()).toEqual(['Sign out'])
    await tab.follow('theirs')
    await tab.sees('Execution 1 is serving')
    expect(await page.locator('.tabs a').allInnerTexts()).toEqual(['Timeline', 'Usage'])
    expect(await buttons()).toEqual(['Sign out'])

    await page.evaluate(`location.hash = 'key=${owner.key}'`)
    await tab.button('New sandbox').waitFor()
    expect(await page.getByText('Workers').count()).toBe(0)
    await tab.follow('theirs')
    await tab.button('Move').click()
    await tab.confirm('Move')
    await until(async () => (await page.locator('.bar.running').count()) === 2)

    await sandbox.kill()
    await tab.sees('It has ended: it was killed.')
    tab.expectErrors(/status of 401/)
    await server.api('DELETE', `/berth/v1/keys/${owner.id}`)
    await tab.sees('does not know that key')
    expect(tab.requests.filter((url) => /workers$/.test(url))).toEqual([])
  })
})
