import { beforeAll, describe, expect, test } from 'bun:test'
import type { Sandbox } from 'e2b'
import { until } from '../support/until.ts'
import { context, server, Tab } from './rig.ts'

const MARKUP = '<img src=x onerror=ran=1>'
/** Answers every path with a page that any origin may read and any cache may keep. */
const APP = `
from http.server import *
class Page(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        for header in ('content-type', 'text/html'), ('access-control-allow-origin', '*'), ('cache-control', 'max-age=600'):
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(b'<title>app</title>')
ThreadingHTTPServer(('127.0.0.1', 8000), Page).serve_forever()`

describe('what a sandbox controls', () => {
  let sandbox: Sandbox
  beforeAll(async () => {
    sandbox = await server.create({ metadata: { name: MARKUP, [`${MARKUP}key`]: `${MARKUP}value` } })
    await sandbox.files.write([
      { path: 'app.py', data: APP },
      { path: MARKUP, data: `${MARKUP}content` },
      { path: 'lure', data: `\x1b]0;title\x07\x1b]8;;${server.url}/lure\x07${MARKUP}label\x1b]8;;\x07\n` },
      { path: 'page.html', data: '<title>file</title><script>document.title = "ran"</script>' },
      { path: 'image.svg', data: '<svg xmlns="http://www.w3.org/2000/svg"><script>window.ran = 1</script></svg>' },
      { path: 'script.js', data: 'window.ran = 1' },
    ])
    await sandbox.commands.run('python3 app.py', { background: true, timeoutMs: 0 })
  })

  test('names, contents, events, and the links and titles of a terminal stay text', async () => {
    await using tab = await Tab.open()
    const { page } = tab
    const isInert = async () =>
      expect(await page.evaluate('[window.ran, document.querySelector("main img")]')).toEqual([undefined, null])
    // The gateway would report no such target, and the page must not rely on that.
    const egress = {
      at: new Date().toISOString(),
      kind: 'egress',
      verdict: 'denied',
      target: `${MARKUP}:443`,
      count: 1,
    }
    await page.route('**/events', async (route) => route.fulfill({ json: [...(await server.events(sandbox)), egress] }))
    await tab.sees(MARKUP)
    await isInert()
    await tab.follow(MARKUP)
    await tab.sees(`${MARKUP}key`)
    await tab.sees(`${MARKUP}value`)

    await tab.type('clear; cat lure')
    await tab.printed(`${MARKUP}label`)
    let dialogs = 0
    page.on('dialog', (dialog) => ++dialogs && dialog.dismiss())
    await page.locator('.xterm-screen').hover({ position: { x: 20, y: 8 } })
    await page.locator('.xterm-screen').click({ position: { x: 30, y: 8 } })
    expect([await page.title(), dialogs, context.pages().length]).toEqual([`${MARKUP} · Berth`, 0, 1])
    await isInert()

    await tab.follow('timeline')
    await tab.sees(`Blocked traffic to ${MARKUP}:443.`)
    await isInert()
    await tab.follow('files')
    await tab.button(MARKUP).click()
    await tab.sees(`${MARKUP}content`)
    await isInert()
    await page.unrouteAll({ behavior: 'wait' })
  })

  test("a port opens on an origin of its own, and can neither reach the dashboard nor answer in the API's name", async () => {
    await until(async () => (await sandbox.commands.run('curl -s localhost:8000 || true')).stdout)
    await using tab = await Tab.on(sandbox, 'ports')
    const origin = `http://8000-${sandbox.sandboxId}.localhost:${new URL(server.url).port}`
    const [opened] = await Promise.all([context.waitForEvent('page'), tab.follow(origin)])
    await using app = opened
    await until(async () => (await app.title()) === 'app')
    const seen = await app.evaluate('[origin, opener, document.referrer, sessionStorage.length, document.cookie]')
    expect(seen).toEqual([origin, null, '', 0, ''])
    await app.goto(`${origin}/dashboard/`)
    expect(await app.title()).toBe('app')

    // What such a request brought would be cached under a URL of the dashboard's origin.
    const headers = JSON.stringify({ 'e2b-sandbox-id': sandbox.sandboxId, 'e2b-sandbox-port': '8000' })
    for (const path of ['/files/page', '/process.x', '/dashboard/']) {
      const answer = await app.evaluate(
        `fetch('${server.url}${path}', { headers: ${headers} }).then((r) => r.text(), () => 'blocked')`,
      )
      expect([path, answer]).toEqual([path, 'blocked'])
    }
  })

  test("a file at a signed URL is on the dashboard's origin, and runs neither as a page nor as its script", async () => {
    await using tab = await Tab.open()
    const { page } = tab
    await tab.sees('Workers')
    tab.expectErrors(/Content Security Policy|Trusted|sandboxed|status of 401/)
    const script = await sandbox.downloadUrl('script.js')
    expect(await (await fetch(script)).text()).toBe('window.ran = 1')
    // The parser's own script elements get past Trusted Types, so this one is put in the page itself.
    await page.route('**/dashboard/', async (route) => {
      const response = await fetch(route.request().url())
      const body = `${await response.text()}<script src="${script}"></script><script>window.ran = 1</script>`
      await route.fulfill({
        headers: {
          'content-type': 'text/html',
          'content-security-policy': response.headers.get('content-security-policy'),
        },
        body,
      })
    })
    await page.reload()
    await tab.sees('Workers')
    expect(await page.evaluate('window.ran')).toBeUndefined()
    await expect(page.evaluate('document.body.innerHTML = "<b>"')).rejects.toThrow('TrustedHTML')

    for (const file of ['page.html', 'image.svg']) {
      await page.goto(await sandbox.downloadUrl(file))
      expect(await page.evaluate('[origin, window.ran, document.title === "ran"]')).toEqual(['null', undefined, false])
    }
  })

  test('the page cannot be framed, sniffed or cached, and sends no referrer', async () => {
    const { headers } = await fetch(`${server.url}/dashboard/`)
    expect(Object.fromEntries(headers)).toMatchObject({
      'x-content-type-options': 'nosniff',
      'referrer-policy': 'no-referrer',
      'cross-origin-opener-policy': 'same-origin',
      'cache-control': 'no-store',
    })
    expect(headers.get('content-security-policy')?.split('; ')).toContainValues([
      "default-src 'none'",
      "frame-ancestors 'none'",
    ])
    for (const name of ['absent.js', 'constructor', '..%2fpackage.json'])
      expect((await fetch(`${server.url}/dashboard/${name}`)).status).toBe(404)
  })
})
