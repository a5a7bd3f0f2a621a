import { expect, test } from 'bun:test'
import { readFileSync } from 'node:fs'
import { join } from 'node:path'
import { parseEnv } from 'node:util'
import { CLIENT_PYTHON } from '../support/interpreter-lab.ts'
import type { Rig } from './interpreter.isolated.ts'

export function clients({ server }: Rig) {
  /** As a user would, with the server's `env` file. */
  async function run(...command: string[]): Promise<string> {
    const env = parseEnv(readFileSync(join(server.dataDir, 'env'), 'utf8'))
    const { stdout, stderr, exitCode } = await Bun.$`${command}`.env(env).cwd(server.dataDir).quiet().nothrow()
    if (exitCode !== 0) throw new Error(`${stdout}${stderr}`)
    return stdout.toString()
  }

  test('the example analyses a spreadsheet, and saves a chart', async () => {
    const printed = await run(process.execPath, join(import.meta.dir, '../../examples/spreadsheet.mjs'))
    expect(printed).toMatch(/West\W+6705/)
    const chart = readFileSync(join(server.dataDir, 'revenue.png'))
    expect(chart.toString('latin1', 1, 4)).toBe('PNG')
    expect(chart.readUInt32BE(16)).toBeGreaterThan(300)
  })

  test.each(['sandbox_sync', 'sandbox_async', 'interpreter_sync', 'interpreter_async'])(
    "Python's client works: %s",
    async (name) => {
      expect(await run(CLIENT_PYTHON, join(import.meta.dir, 'clients.py'), name)).toBe('passed\n')
    },
  )
}
