import { type ChildProcess, spawn } from 'node:child_process'
import { once } from 'node:events'
import { rmSync, writeFileSync, writeSync } from 'node:fs'
import { join } from 'node:path'
import { createInterface } from 'node:readline'
import { setTimeout as sleep } from 'node:timers/promises'
import { BerthError, messageOf } from '../common/errors.ts'
import { SECOND } from '../common/limits.ts'
import { RARER_COLLECTIONS } from '../wire/buffers.ts'
import { BUN_FLAGS } from '../wire/guest-layout.ts'

// A child gets its settings as one argument, and as lines on stdin those that are secret, large or can change.
// It answers with one line on stdout, and ends when its stdin does.

/** The exit code of a child that must not be started again. */
export const FOR_GOOD = 78

type Greeting<Ready> = { ready: Ready } | { error: string }

/** The child's side: starts it, and reports how that went. */
export async function runAsChild<Config, Secrets>(
  start: (
    config: Config,
    secrets: Secrets,
    onChange: (listener: (secrets: Secrets) => void) => void,
  ) => Promise<unknown>,
  orphaned: () => unknown,
) {
  const greet = (greeting: Greeting<unknown>) => writeSync(1, `${JSON.stringify(greeting)}\n`)
  const lines = createInterface({ input: process.stdin }).on('close', orphaned)
  const onChange = (listener: (secrets: Secrets) => void) => lines.on('line', (line) => listener(JSON.parse(line)))
  try {
    const [first] = await once(lines, 'line')
    greet({ ready: (await start(JSON.parse(process.argv[2] ?? ''), JSON.parse(first), onChange)) ?? null })
  } catch (error) {
    greet({ error: messageOf(error) })
    process.exit(1)
  }
}

type Running<Ready> = { process: ChildProcess; ready: Ready; exit: Promise<number | null> }

/** Nothing else of the environment reaches a child, and no secret. */
const INHERITED = /^(PATH|KUBERNETES_SERVICE_(HOST|PORT))$/

interface Spec {
  name: string
  program: 'control' | 'worker'
  config: object
  secrets: object
  /** A command that execs its arguments. */
  wrapper?: string[]
  pidFolder?: string
  say(line: string): void
}

/** One of Berth's processes, started again whenever it ends unasked. */
export class Child<Ready> {
  #running: Promise<Running<Ready>>
  #stopping = false
  readonly #gaveUp = Promise.withResolvers<void>()

  constructor(private readonly spec: Spec) {
    this.#running = this.#start()
    this.#running.catch(() => this.#notePid(undefined))
  }

  /** Settles if it ends for good. */
  get gaveUp(): Promise<void> {
    return this.#gaveUp.promise
  }

  /** Fails if the first start does. */
  async ready(): Promise<Ready> {
    return (await this.#running).ready
  }

  /** For this run and any later one. */
  async changeSecrets(secrets: object): Promise<void> {
    this.spec.secrets = { ...this.spec.secrets, ...secrets }
    ;(await this.#running.catch(() => undefined))?.process.stdin?.write(`${JSON.stringify(secrets)}\n`)
  }

  /** Asks it to end, by a signal or by closing its stdin. Returns its exit code. */
  async stop(how: 'SIGTERM' | 'hang up'): Promise<number | null> {
    this.#stopping = true
    const running = await this.#running.catch(() => undefined)
    if (how === 'SIGTERM') running?.process.kill(how)
    else running?.process.stdin?.end()
    const code = (await running?.exit) ?? null
    this.#notePid(undefined)
    return code
  }

  #notePid(pid: number | undefined): void {
    const { pidFolder, name } = this.spec
    if (!pidFolder) return
    if (pid) writeFileSync(join(pidFolder, `${name}.pid`), `${pid}\n`)
    else rmSync(join(pidFolder, `${name}.pid`), { force: true })
  }

  async #start(): Promise<Running<Ready>> {
    const { name, program, config, wrapper = [] } = this.spec
    const script = join(import.meta.dir, '../main', `${program}.ts`)
    const [command = '', ...args] = [...wrapper, process.execPath, ...BUN_FLAGS, script, JSON.stringify(config)]
    // In a session of its own, so that Ctrl-C reaches only the supervisor, which stops things in order.
    const child = spawn(command, args, {
      stdio: ['pipe', 'pipe', 'inherit'],
      detached: true,
      env: {
        ...Object.fromEntries(Object.entries(process.env).filter(([name]) => INHERITED.test(name))),
        ...RARER_COLLECTIONS,
      },
      cwd: '/',
    })
    child.stdin.on('error', () => {}).write(`${JSON.stringify(this.spec.secrets)}\n`)
    const exit = once(child, 'exit').then(([code]) => code as number | null)
    const line = once(createInterface({ input: child.stdout }), 'line').then(
      ([text]) => JSON.parse(text) as Greeting<Ready>,
    )
    this.#notePid(child.pid)
    const greeting = await Promise.race([
      line,
      once(child, 'close').then(() => ({ error: `${name} ended as it started` })),
    ])
    if ('error' in greeting) {
      await exit
      throw new BerthError('unavailable', greeting.error)
    }
    void exit.then((code) => (code === FOR_GOOD ? this.#gaveUp.resolve() : this.#restart()))
    return { process: child, ready: greeting.ready, exit }
  }

  #restart(): void {
    if (this.#stopping) return
    const { name, say } = this.spec
    say(`${name} ended unexpectedly; starting it again`)
    const retry = async (): Promise<Running<Ready>> => {
      for (;;) {
        try {
          return await this.#start()
        } catch (error) {
          if (this.#stopping) throw error
          say(`${name} did not start: ${messageOf(error)}`)
          await sleep(SECOND)
        }
      }
    }
    this.#running = retry()
  }
}
