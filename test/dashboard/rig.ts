import { expect } from 'bun:test'
import type { Page } from 'playwright-core'
import { launchChromium } from '../support/browser.ts'
import { Server } from '../support/server.ts'

export const [server, browser] = await Promise.all([Server.start('--workers', '2'), launchChromium()])
export const context = await browser.newContext({ viewport: { width: 960, height: 720 }, reducedMotion: 'reduce' })
context.setDefaultTimeout(60_000)

/** Runs before the dashboard does. Its polls come ten times as often, so that tests do not wait for them. */
await context.addInitScript(`{
  const { setTimeout } = window
  window.setTimeout = (run, ms, ...rest) => setTimeout(run, ms >= 1000 && ms <= 5000 ? ms / 10 : ms, ...rest)
}`)

/** One tab on the dashboard. Disposing of it fails on any console error, and on any request to another origin. */
export class Tab {
  readonly requests: string[] = []
  readonly #problems: string[] = []
  #expected: RegExp | undefined

  private constructor(readonly page: Page) {
    page.on('console', (message) => message.type() === 'error' && this.#problems.push(message.text()))
    page.on('pageerror', (error) => this.#problems.push(String(error.stack)))
    page.on('request', (request) => this.requests.push(request.url()))
    page.on('websocket', (socket) => this.requests.push(socket.url().replace(/^ws/, 'http')))
  }

  static async open(path = `/dashboard/#key=${server.key}`): Promise<Tab> {
    const tab = new Tab(await context.newPage())
    await tab.page.goto(server.url + path)
    return tab
  }

  static async on({ sandboxId }: { sandboxId: string }, view: string, key = server.key): Promise<Tab> {
    const tab = await Tab.open(`/dashboard/#key=${key}`)
    await tab.page.evaluate(`location.hash = '#/sandboxes/${sandboxId}/${view}'`)
    return tab
  }

  /** Chromium logs every request that fails. */
  expectErrors(pattern: RegExp): void {
    this.#expected = pattern
  }

  button = (name: string) => this.page.getByRole('button', { name, exact: true })
  follow = (name: string) => this.page.getByRole('link', { name, exact: true }).first().click()
  sees = (text: string | RegExp) => this.page.getByText(text).filter({ visible: true }).first().waitFor()

  /** Says yes in the dialog, and waits for the work to be done. */
  async confirm(name: string): Promise<void> {
    const dialog = this.page.getByRole('dialog')
    await dialog.getByRole('button', { name, exact: true }).click()
    await dialog.waitFor({ state: 'detached' })
  }

  async type(line: string): Promise<void> {
    await this.page.locator('.screen:not(.inactive)').click()
    await this.page.keyboard.type(line)
    await this.page.keyboard.press('Enter')
  }

  printed = (text: string) => this.page.locator('.xterm-rows', { hasText: text }).waitFor()

  async [Symbol.asyncDispose](): Promise<void> {
    const problems = this.#problems.filter((problem) => !this.#expected?.test(problem))
    await this.page.close()
    expect(problems).toEqual([])
    expect(this.requests.filter((url) => new URL(url).origin !== server.url)).toEqual([])
  }
}

export const stateOf = async ({ sandboxId }: { sandboxId: string }) =>
  (await server.api('GET', `/berth/v1/sandboxes/${sandboxId}`)).body.state
