import type { CommandHandle, Sandbox } from 'e2b'
import { HOUR } from '../../src/common/limits.ts'
import type { Server } from '../support/server.ts'
import { Connection, Dropped, type Reply } from './connection.ts'
import type { Tally } from './tally.ts'

export const IDENTITY = '/home/user/identity'
export const LEDGER = '/home/user/ledger'

/**
 * A sandbox that knows who it is, and counts what is done to it.
 *
 * Each execution is stamped with its generation in a file, after the snapshot that it came from. An earlier
 * execution cannot hold that stamp, so an answer with an older one than was acknowledged came from the wrong place.
 *
 * Each effect appends its own number to a ledger, which must end up holding every acknowledged number exactly once.
 * That also catches an effect which reached an execution after its snapshot.
 */
export class Subject {
  readonly #stamp = { acknowledged: 0, sent: 0 }
  /** By number: whether that effect was acknowledged. One that failed may have happened or not. */
  readonly #effects: boolean[] = []

  private constructor(
    readonly server: Server,
    readonly sandbox: Sandbox,
    private readonly counter: CommandHandle,
    readonly tally: Tally,
  ) {}

  static async start(server: Server, tally: Tally): Promise<Subject> {
    const sandbox = await server.create({ timeoutMs: 24 * HOUR })
    const counter = await sandbox.commands.run(`exec cat >>${LEDGER}`, { background: true, stdin: true, timeoutMs: 0 })
    const subject = new Subject(server, sandbox, counter, tally)
    await subject.stamp(1)
    return subject
  }

  connect(): Connection {
    const { server, sandbox, tally } = this
    return new Connection(new URL(server.url), server.headersFor(sandbox), (error) => tally.fault('dropped', error))
  }

  async stamp(generation: number): Promise<void> {
    this.#stamp.sent = generation
    await this.sandbox.files.write(IDENTITY, `${this.sandbox.sandboxId} ${generation}\n`)
    this.#stamp.acknowledged = generation
  }

  /** Runs one operation, and counts it and any failure. */
  async perform(kind: 'reads' | 'appends' | 'commands', connection: Connection): Promise<void> {
    try {
      if (kind === 'reads') await this.#read(connection)
      else await (kind === 'appends' ? this.#append(connection) : this.#command(connection))
    } catch (error) {
      if (!(error instanceof Dropped)) this.tally.fault('errors', error)
    }
    this.tally.done[kind]++
  }

  /** Ends the counting, and compares the ledger with what was acknowledged. */
  async audit(): Promise<void> {
    const { sandbox, tally } = this
    await this.counter
      .closeStdin()
      .then(() => this.counter.wait())
      .catch((error) => tally.fault('dropped', error))
    const seen = new Set<number>()
    for (const line of (await sandbox.files.read(LEDGER)).split('\n').slice(0, -1)) {
      const [owner, number] = [line.slice(0, TAG_LENGTH), Number(line.slice(TAG_LENGTH + 1))]
      if (owner !== this.#tag || !(number in this.#effects)) tally.fault('wrongExecution', `a stray effect: ${line}`)
      else if (seen.has(number)) tally.fault('repeated', line)
      else seen.add(number)
    }
    for (const [number, isAcknowledged] of this.#effects.entries()) {
      if (isAcknowledged && !seen.has(number)) tally.fault('missing', `${this.#tag} ${number}`)
    }
  }

  get #tag(): string {
    return this.sandbox.sandboxId.slice(0, TAG_LENGTH)
  }

  async #read(connection: Connection): Promise<void> {
    const oldest = this.#stamp.acknowledged
    this.#checkIdentity(bodyOf(await connection.get(`/files?path=${IDENTITY}`)).toString(), oldest)
  }

  async #append(connection: Connection): Promise<void> {
    const number = this.#effects.push(false) - 1
    const request = { process: { pid: this.counter.pid }, input: { stdin: btoa(`${this.#tag} ${number}\n`) } }
    bodyOf(await connection.post('/process.Process/SendInput', 'application/json', JSON.stringify(request)))
    this.#effects[number] = true
  }

  async #command(connection: Connection): Promise<void> {
    const [number, oldest] = [this.#effects.push(false) - 1, this.#stamp.acknowledged]
    const code = 1 + (number % 100)
    const script = `echo ${this.#tag} ${number} >>${LEDGER}; read -r _ stamp <${IDENTITY}; echo $E2B_SANDBOX_ID $stamp; exit ${code}`
    const request = JSON.stringify({ process: { cmd: '/bin/sh', args: ['-c', script] }, stdin: false })
    const reply = await connection.post('/process.Process/Start', 'application/connect+json', envelope(request))
    const messages = messagesIn(bodyOf(reply))
    if (!messages.some(({ event }) => event?.end?.exitCode === code)) {
      throw new Error(`a command that exits ${code} gave ${JSON.stringify(messages)}`)
    }
    this.#effects[number] = true
    this.#checkIdentity(messages.map(({ event }) => atob(event?.data?.stdout ?? '')).join(''), oldest)
  }

  #checkIdentity(answer: string, oldest: number): void {
    const [, id, generation] = /^(\w+) (\d+)\n$/.exec(answer) ?? []
    const { sandboxId } = this.sandbox
    if (id === sandboxId && Number(generation) >= oldest && Number(generation) <= this.#stamp.sent) return
    this.tally.fault('wrongExecution', `${JSON.stringify(answer)} answered for ${sandboxId} ${oldest}`)
  }
}

const TAG_LENGTH = 6

export function bodyOf({ status, body }: Reply): Buffer {
  if (status !== 200) throw new Error(`${status}: ${body}`)
  return body
}

function envelope(json: string): string {
  const header = Buffer.alloc(5)
  header.writeUInt32BE(json.length, 1)
  return header.toString('latin1') + json
}

function messagesIn(body: Buffer): { event?: { data?: { stdout?: string }; end?: { exitCode: number } } }[] {
  const messages = []
  for (let at = 0, end = 0; at < body.length; at = end) {
    end = at + 5 + body.readUInt32BE(at + 1)
    messages.push(JSON.parse(body.toString('utf8', at + 5, end)))
  }
  return messages
}
