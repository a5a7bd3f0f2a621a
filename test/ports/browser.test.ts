import { afterAll, expect, test } from 'bun:test'
import { launchChromium } from '../support/browser.ts'
import { PortApp } from '../support/port-app.ts'
import { Server } from '../support/server.ts'
import { until } from '../support/until.ts'

const server = await Server.start()
const [app, browser] = await Promise.all([PortApp.create(server), launchChromium()])
afterAll(() => browser.close().finally(() => server.close()))

const page = await browser.newPage()
const addressOf = (port: number) => `http://${app.sandbox.getHost(port)}/page`

test('Chromium loads a page at its getHost() address, and keeps its WebSocket across a move', async () => {
  const logged = (entry: string) =>
    until(() => page.evaluate<boolean>(`log.includes('${entry}') || log.includes('closed')`))
  await page.goto(addressOf(8000))
  expect(await page.title()).toBe('Served from a sandbox')
  await logged('open')
  await page.evaluate('socket.send("before")')
  const moved = server.move(app.sandbox)
  await page.evaluate('socket.send("during")')
  expect(await moved).toMatchObject({ generation: 2 })
  await page.evaluate('socket.send("after")')
  await logged('after')
  expect(await page.evaluate<string[]>('log')).toEqual(['open', 'before', 'during', 'after'])
})

test('two ports are different origins: they share no storage or cookie, and cannot read each other', async () => {
  const stored = () => page.evaluate<unknown[]>('[localStorage.getItem("secret"), document.cookie]')
  const read = (port: number) =>
    page.evaluate<unknown>(`fetch('${addressOf(port)}').then(({ status }) => status, () => 'blocked')`)
  await page.goto(addressOf(8000))
  await page.evaluate('localStorage.secret = "mine"; document.cookie = "secret=mine"')
  expect(await stored()).toEqual(['mine', 'secret=mine'])
  await page.goto(addressOf(8001))
  expect(await stored()).toEqual([null, ''])
  expect([await read(8001), await read(8000)]).toEqual([200, 'blocked'])
})
