import { afterAll, beforeAll, describe, expect, test } from 'bun:test'
import type { Sandbox } from 'e2b'
import { crashRuntime } from '../support/machine-state.ts'
import { until } from '../support/until.ts'
import { server, stateOf, Tab } from './rig.ts'

// One visit, in order: each test goes on from the last.
describe("a sandbox's page", () => {
  let sandbox: Sandbox
  let tab: Tab
  beforeAll(async () => {
    // Any request to its guest would wake it.
    const lifecycle = { onTimeout: 'pause', autoResume: true } as const
    sandbox = await server.create({ lifecycle, metadata: { name: 'mover' } })
    tab = await Tab.on(sandbox, 'terminal')
  })
  afterAll(() => tab[Symbol.asyncDispose]())

  test('a shell that was never typed in ends when its page is left', async () => {
    const shells = async () => (await sandbox.commands.list()).length
    await tab.sees('Connected through')
    expect(await shells()).toBe(1)
    await tab.follow('Overview')
    await until(async () => (await shells()) === 0)
    await tab.follow('mover')
  })

  test('the terminal keeps its shell through a move, which the timeline draws and explains', async () => {
    const { worker: from } = await server.execution(sandbox)
    const to = from === 'w1' ? 'w2' : 'w1'
    const { page } = tab
    await tab.type('kept=41; echo before $kept')
    await tab.printed('before 41')
    await page.keyboard.type('echo "aft')
    await tab.button('Move').click()
    await page.getByRole('combobox').selectOption(to)
    await tab.confirm('Move')
    await tab.type('er $((kept + 1))"')
    await tab.printed('after 42')
    await tab.sees(`Connected through ${to}`)
    await page.keyboard.press('Shift+F6')
    expect(await page.evaluate('document.activeElement.type')).toBe('checkbox')

    await tab.follow('timeline')
    const list = page.locator('.events')
    await list.getByText(`Worker ${from} refused a request for execution 1, because`).first().waitFor()
    await list.getByText(`refused at execution 1 on ${from} went on to execution 2 on ${to}`).first().waitFor()
    const heightOf = async (selector: string) => {
      const box = await page.locator(`.lanes ${selector}`).first().boundingBox()
      return Math.round(box.y + box.height / 2)
    }
    const [left, reached] = [await heightOf(`li:text-is("${from}")`), await heightOf(`li:text-is("${to}")`)]
    const drawn = ['Execution 1 is', 'Worker', 'Execution 2 is', 'Repaired'].map((start) => `[aria-label^="${start}"]`)
    expect(await Promise.all(drawn.map(heightOf))).toEqual([left, left, reached, reached])
    await page.locator('.mark').first().focus()
    await page.locator('figcaption').getByText('so the edge looked for a newer route').waitFor()

    await tab.follow('Overview')
    await tab.follow('mover')
    await tab.type('echo back $kept')
    await tab.printed('back 41')
  })

  test('looking at it does not wake it, and after a pause the terminal attaches to the same shell', async () => {
    await tab.button('Pause').click()
    await tab.sees('The sandbox is paused. Resume it to attach again.')
    {
      await using onlooker = await Tab.on(sandbox, 'terminal')
      await onlooker.sees('Resume it to open a shell')
      for (const view of ['files', 'ports', 'usage']) {
        await onlooker.follow(view)
        await onlooker.page.getByRole('region', { name: view }).getByText('This sandbox is paused').waitFor()
      }
      expect(onlooker.requests.filter((url) => /\/(process|file|access)/.test(url))).toEqual([])
    }
    expect(await stateOf(sandbox)).toBe('paused')

    await tab.button('Resume').click()
    await tab.button('Attach again').click()
    await tab.printed('before 41')
    await tab.type('echo "again $kept"')
    await tab.printed('again 41')
    await tab.type('exit 3')
    await tab.sees('The shell exited with code 3.')
    await tab.button('New shell').click()
    await tab.type('echo "new [$kept]"')
    await tab.printed('new []')
  })

  test('files are browsed, read, downloaded and uploaded', async () => {
    await sandbox.commands.run('mkdir work; cd work; echo héllo >a.txt; seq 100000 >long; cp /bin/true program')
    await tab.follow('files')
    const { page } = tab
    const upload = (name: string, text: string) =>
      page.locator('input[type=file]').setInputFiles({ name, mimeType: 'text/plain', buffer: Buffer.from(text) })
    for (const [name, shown] of [
      ['a.txt', 'héllo'],
      ['long', 'its first 256 KiB'],
      ['program', 'not text'],
    ]) {
      await tab.button('work').click()
      await tab.button(name).click()
      await tab.sees(shown)
    }
    const [download] = await Promise.all([page.waitForEvent('download'), tab.button('Download').click()])
    expect(await Bun.file(await download.path()).bytes()).toEqual(
      await sandbox.files.read('work/program', { format: 'bytes' }),
    )

    await tab.button('work').click()
    await tab.button('Upload').waitFor()
    await upload('new.txt', 'one')
    await tab.button('new.txt').waitFor()
    await upload('new.txt', 'two')
    await tab.sees('This folder already has new.txt.')
    expect(await sandbox.files.read('work/new.txt')).toBe('one')
    await tab.confirm('Replace')
    expect(await sandbox.files.read('work/new.txt')).toBe('two')
  })

  test('usage is drawn against its limits, and every view fits 380 pixels', async () => {
    await tab.follow('usage')
    await tab.page.setViewportSize({ width: 380, height: 700 })
    const graph = (name: string) => tab.page.getByRole('figure', { name }).innerText()
    expect(await graph('CPU')).toMatch(/[\d.]+%\s+of \d+ CPU/)
    expect(await graph('Memory')).toMatch(/\d MiB\s+of \d+ [MG]iB/)
    expect(await graph('Disk')).toMatch(/\d [KM]?i?B\s+of \d+ GiB/)
    for (const [view, sign] of Object.entries({
      terminal: 'Connected',
      files: '.bashrc',
      ports: 'Nothing is',
      timeline: 'Routing',
    })) {
      await tab.follow(view)
      await tab.sees(sign)
      expect([view, await tab.page.evaluate('document.documentElement.scrollWidth')]).toEqual([view, 380])
    }
  })

  test('a lost sandbox is recovered, and a fork opens on its own page', async () => {
    await tab.follow('timeline')
    await crashRuntime(server.guests(sandbox)[0])
    await tab.button('Recover').click()
    await tab.confirm('Recover')
    await tab.sees('rolled back to snapshot')
    await tab.button('Fork').click()
    await until(() => !tab.page.url().includes(sandbox.sandboxId))
    await tab.type('echo fork $USER')
    await tab.printed('fork user')
    expect(await stateOf(sandbox)).toBe('running')
  })
})
