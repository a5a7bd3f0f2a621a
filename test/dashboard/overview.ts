import { describe, expect, test } from 'bun:test'
import { until } from '../support/until.ts'
import { context, server, stateOf, Tab } from './rig.ts'

describe('the overview', () => {
  test('leads a newcomer to a first sandbox, drains its worker, and removes it only when that is confirmed', async () => {
    await using tab = await Tab.open()
    const { page } = tab
    await tab.button('Create your first sandbox').click()
    await page.getByLabel('Name', { exact: true }).fill('first')
    await page.getByLabel('Template').fill('absent')
    tab.expectErrors(/status of 404/)
    await tab.button('Create').click()
    await page.getByRole('dialog').getByRole('alert').getByText('absent').waitFor()
    await page.getByLabel('Template').fill('base')
    await tab.confirm('Create')
    await page.getByRole('heading', { name: 'first' }).waitFor()
    const sandbox = { sandboxId: page.url().split('/').at(-1) as string }
    const { worker } = await server.execution(sandbox)

    await tab.follow('Overview')
    const [from, to] = [worker, worker === 'w1' ? 'w2' : 'w1'].map((name) => page.getByLabel(`Worker ${name}`))
    await from.getByRole('link', { name: 'first' }).waitFor()
    await from.getByRole('button', { name: 'Drain' }).click()
    await tab.confirm('Drain')
    await to.getByRole('link', { name: 'first' }).waitFor()
    await from.getByRole('button', { name: 'Undrain' }).click()
    await from.getByText('ready').waitFor()

    await tab.follow('first')
    await tab.button('Remove').click()
    await tab.confirm('Cancel')
    expect(await stateOf(sandbox)).toBe('running')
    await tab.button('Remove').click()
    await tab.confirm('Remove')
    await tab.sees('No sandboxes yet')
    expect(await stateOf(sandbox)).toBe('ended')
  })

  test('says when the server cannot be reached, and asks nothing while its tab is hidden', async () => {
    await using tab = await Tab.open()
    const { page } = tab
    await tab.sees('Live')
    tab.expectErrors(/ERR_INTERNET_DISCONNECTED/)
    await context.setOffline(true)
    await tab.sees('The server cannot be reached').finally(() => context.setOffline(false))
    await tab.sees('Live')

    const setHidden = (hidden: boolean) => `
      Object.defineProperty(document, 'hidden', { value: ${hidden}, configurable: true })
      document.dispatchEvent(new Event('visibilitychange'))`
    // The page's own timers run in order, so every poll that was due has had its turn after this one.
    const askedWhileHidden = await page.evaluate(`new Promise((resolve) => {
      const { fetch } = window
      window.asked = 0
      window.fetch = (...call) => (asked++, fetch(...call))
      ${setHidden(true)}
      setTimeout(() => resolve(asked), 5000)
    })`)
    expect(askedWhileHidden).toBe(0)
    await page.evaluate(setHidden(false))
    await until(() => page.evaluate('asked > 0'))
  })

  test('draws a page of a thousand sandboxes, searches them all, and fits 380 pixels', async () => {
    await using tab = await Tab.open()
    const { page } = tab
    const sandboxes = Array.from({ length: 1200 }, (_, number) => ({
      id: String(number).padStart(24, 'a'),
      ...{ template: 'base', cpus: 1, memoryMiB: 256, metadata: { job: `<${number}>` } },
      state: number % 4 ? 'running' : 'paused',
      startedAt: new Date().toISOString(),
    }))
    await page.route('**/berth/v1/sandboxes?*', (route) => {
      const isSecond = route.request().url().includes('nextToken')
      const json = isSecond
        ? { sandboxes: sandboxes.slice(1000) }
        : { sandboxes: sandboxes.slice(0, 1000), nextToken: 'more' }
      return route.fulfill({ json })
    })
    await page.setViewportSize({ width: 380, height: 700 })
    await tab.sees('100 of 1,200')
    const rows = page.locator('tbody tr')
    expect(await rows.count()).toBe(100)
    expect(await page.evaluate('document.documentElement.scrollWidth')).toBe(380)
    await page.getByText('Paused 300').click()
    await tab.sees('100 of 300')
    await page.getByLabel('Search sandboxes').fill('job=<1196>')
    await until(async () => (await rows.count()) === 1)
    expect(await rows.innerText()).toContain('aaaa1196')
  })
})
