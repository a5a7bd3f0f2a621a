import { expect } from 'bun:test'
import { mkdtempSync, rmSync } from 'node:fs'
import { tmpdir } from 'node:os'
import { join } from 'node:path'
import type { Sandbox } from 'e2b'
import { launch } from '../../support/cli.ts'
import { BERTH, Server } from '../../support/server.ts'

type Variables = Record<string, string | undefined>

export const server = new Server()
export const folder = mkdtempSync(join(tmpdir(), 'berth-commands-'))
/** For the tests that leave it running. */
export let sandbox: Sandbox
export let id: string

export async function setUp(): Promise<void> {
  await server.start()
  sandbox = await server.create({ timeoutMs: 3_600_000 })
  id = sandbox.sandboxId
}

export async function tearDown(): Promise<void> {
  rmSync(folder, { recursive: true })
  await server.close()
}

/** In its shell lines, `berth` is the command and `$id` the shared sandbox. */
export const environment = (more: Variables = {}): Variables => ({
  PATH: `${join(BERTH, '..')}:${process.env.PATH}`,
  E2B_API_URL: server.url,
  E2B_API_KEY: server.key,
  BERTH_DATA_DIR: join(folder, 'no-data'),
  id,
  ...more,
})

export const start = (args: string[], env?: Variables) =>
  launch([BERTH, ...args], { cwd: folder, env: environment(env) })

/** Runs a line of bash, in which a pipeline fails if any part does. */
export async function shell(line: string, env?: Variables) {
  const options = { cwd: folder, env: environment(env), stdin: 'ignore', stderr: 'pipe' } as const
  const child = Bun.spawn(['bash', '-o', 'pipefail', '-c', line], options)
  const [code, stdout, stderr] = await Promise.all([child.exited, child.stdout.text(), child.stderr.text()])
  return { code, stdout, stderr }
}

/** What a line prints, which must succeed and leave stderr empty. */
export async function output(line: string, env?: Variables): Promise<string> {
  const { stdout, ...rest } = await shell(line, env)
  expect(rest).toEqual({ code: 0, stderr: '' })
  return stdout
}

export const json = async (line: string) => JSON.parse(await output(line))

/** A mistake gets its exit code, and a line or two that match. */
export async function expectRefusal(line: string, code: number, what: RegExp, env?: Variables): Promise<void> {
  const result = await shell(line, env)
  expect(result).toEqual({ code, stdout: '', stderr: expect.stringMatching(what) })
  expect(result.stderr).toMatch(/^.+\n(.+\n)?$/)
}

export const labelled = async (label: string): Promise<{ sandboxID: string; endAt: string }[]> =>
  (await server.api('GET', `/v2/sandboxes?metadata=${encodeURIComponent(`test=${label}`)}`)).body
