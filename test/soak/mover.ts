import type { CommandHandle } from 'e2b'
import { KiB, MINUTE } from '../../src/common/limits.ts'
import { seededBytes } from '../support/seeded.ts'
import { until } from '../support/until.ts'
import { type Connection, Dropped } from './connection.ts'
import { bodyOf, type Subject } from './subject.ts'
import { Visitor } from './visitor.ts'

const UPLOADED = '/files?path=/home/user/uploaded'
const UPLOAD_BYTES = 256 * KiB
const PIECE = 4 * KiB
const PIECE_EVERY_MS = 100
const forever = { timeoutMs: 0, requestTimeoutMs: 0 }

/** Moves a sandbox with an upload, a command, a terminal and a port in use, and compares every byte that they carry. */
export class Mover {
  readonly #connection: Connection
  readonly #visitor: Visitor
  #terminal: CommandHandle | undefined
  #screen = ''

  constructor(private readonly subject: Subject) {
    this.#connection = subject.connect()
    this.#visitor = new Visitor(subject)
  }

  /** `seed` decides the bytes. */
  async move(seed: string): Promise<void> {
    const { server, sandbox, tally } = this.subject
    const [connection, file] = [this.#connection, seededBytes(seed, UPLOAD_BYTES)]
    try {
      const terminal = await this.#openTerminal()
      const command = await sandbox.commands.run('exec cat', { ...forever, background: true, stdin: true })
      const uploaded = connection.post(UPLOADED, 'application/octet-stream', '', file.length)
      uploaded.catch(() => {})
      let [at, typed] = [0, '']
      const sendPiece = async () => {
        const text = seededBytes(`${seed} ${typed.length}`, 256).toString('hex')
        typed += text
        // The last piece is held back, so that the upload outlasts the move.
        const end = Math.min(at + PIECE, file.length - PIECE)
        connection.more(file.subarray(at, end))
        at = end
        await Promise.all([
          command.sendStdin(text, forever),
          sandbox.pty.sendInput(terminal.pid, Buffer.from(text), forever),
          this.#visitor.send(text),
        ])
      }

      await sendPiece()
      const moved = server.move(sandbox).catch((error) => tally.fault('errors', error))
      while (!(await Promise.race([moved.then(() => true), Bun.sleep(PIECE_EVERY_MS)]))) await sendPiece()
      await this.subject.stamp((await server.execution(sandbox)).generation)
      await sendPiece()

      connection.more(file.subarray(at))
      bodyOf(await uploaded)
      tally.compare('an upload', file, bodyOf(await connection.get(UPLOADED)))
      await command.closeStdin()
      tally.compare('a command', Buffer.from(typed), Buffer.from((await command.wait()).stdout))
      await sandbox.pty.sendInput(terminal.pid, Buffer.from('.'))
      tally.compare('a terminal', Buffer.from(typed), Buffer.from(await this.#readScreenUpTo('.')))
      tally.compare('a WebSocket', Buffer.from(typed), await this.#visitor.echoed())
      if (await moved) tally.done.moves++
    } catch (error) {
      if (!(error instanceof Dropped)) tally.fault('dropped', error)
      await this.close()
    }
  }

  async close(): Promise<void> {
    this.#connection.close()
    this.#visitor.close()
    const terminal = this.#terminal
    this.#terminal = undefined
    await terminal?.disconnect()
  }

  /** One terminal lasts through all the moves, and echoes what is typed. */
  async #openTerminal(): Promise<CommandHandle> {
    if (this.#terminal) return this.#terminal
    const { sandbox, tally } = this.subject
    const onData = (bytes: Uint8Array) => {
      this.#screen += Buffer.from(bytes).toString('latin1')
    }
    const terminal = await sandbox.pty.create({ ...forever, cols: 80, rows: 24, onData })
    this.#terminal = terminal
    const ended = (why: unknown) => this.#terminal === terminal && tally.fault('dropped', why)
    terminal.wait().then(() => ended('the terminal ended'), ended)
    await sandbox.pty.sendInput(terminal.pid, Buffer.from('stty raw -echo; printf "<%s>" ready; exec cat\n'))
    await this.#readScreenUpTo('<ready>')
    return terminal
  }

  async #readScreenUpTo(mark: string): Promise<string> {
    await until(() => this.#screen.includes(mark), { ms: MINUTE })
    const [before = '', ...after] = this.#screen.split(mark)
    this.#screen = after.join(mark)
    return before
  }
}
