import { expect } from 'bun:test'
import { chmodSync, cpSync, mkdirSync, mkdtempSync, readFileSync, writeFileSync } from 'node:fs'
import { tmpdir } from 'node:os'
import { basename, join } from 'node:path'
import { parseEnv } from 'node:util'
import { launch } from '../support/cli.ts'
import { Server } from '../support/server.ts'
import { until } from '../support/until.ts'

export const CHECKOUT = join(import.meta.dir, '../..')

/** Someone with a fresh clone and a shell. Variables alone keep what they install and store in one folder. */
export class Newcomer {
  readonly home = mkdtempSync(join(tmpdir(), 'berth-package-'))
  readonly clone = join(this.home, 'clone')
  readonly prefix = join(this.home, 'prefix')
  readonly #data = join(this.home, 'data')
  readonly env = {
    ...process.env,
    PATH: `${this.prefix}/bin:${process.env.PATH}`,
    npm_config_prefix: this.prefix,
    npm_config_prefer_offline: 'true',
    BERTH_DATA_DIR: this.#data,
    BERTH_PORT: '0',
    BERTH_UPSTREAM_PROXY: 'http://127.0.0.1:1',
    BERTH_DNS_SERVER: '127.0.0.1:1',
    // Until `berth env` sets these, the command finds the server by its data folder.
    E2B_API_URL: undefined,
    E2B_API_KEY: undefined,
  }

  static async arrive(): Promise<Newcomer> {
    const newcomer = new Newcomer()
    const { home, clone, prefix } = newcomer
    chmodSync(home, 0o755)
    cpSync(CHECKOUT, clone, { recursive: true, filter: (path) => !['.git', 'node_modules'].includes(basename(path)) })
    // The tests are root already, and the real sudo would drop those variables.
    mkdirSync(join(prefix, 'bin'), { recursive: true })
    writeFileSync(join(prefix, 'bin/sudo'), '#!/bin/sh\nexec "$@"\n', { mode: 0o755 })
    await newcomer.types('git init -q && git add -A && git -c user.name=test -c user.email=test@test commit -qm all')
    return newcomer
  }

  #shell(script: string, cwd: string) {
    return launch(['bash', '-euc', script], { cwd, env: this.env })
  }

  /** What a script that must succeed prints. */
  async types(script: string, cwd = this.clone): Promise<string> {
    await using shell = this.#shell(`exec </dev/null\n${script}`, cwd)
    if ((await shell.exit) !== 0) throw new Error(`${script}\nfailed:\n${shell.output}`)
    return shell.output
  }

  /** Runs a script that ends in `berth up`. Disposal is a Ctrl-C, after which nothing may be left. */
  async serves(script: string, cwd = this.clone) {
    const shell = this.#shell(script, cwd)
    await until(() => shell.output.includes('Berth is serving') || Bun.peek.status(shell.exit) !== 'pending', {
      ms: 600_000,
    })
    expect(shell.output).toContain('Berth is serving')
    const variables = parseEnv(readFileSync(join(this.#data, 'env'), 'utf8')) as Record<string, string>
    const stop = async () => {
      process.kill(-shell.pid, 'SIGINT')
      expect([await shell.exit, new Server([], this.#data).leaks()]).toEqual([0, []])
    }
    return { variables, [Symbol.asyncDispose]: stop }
  }
}
