import { stripVTControlCharacters } from 'node:util'
import { z } from 'zod'
import { BerthError, hasCode } from '../../common/errors.ts'
import { limits, MiB, SECOND } from '../../common/limits.ts'
import { parse, parseJson } from '../../common/parse.ts'
import { CODE_INTERPRETER, INTERPRETER_PORT } from '../../wire/guest-layout.ts'
import { IMAGE_BYTES, Output } from '../output.ts'
import { type Block, effects, enter, sandboxId, text, timeoutSeconds, tool } from '../tool.ts'

const MOST_IMAGES = 8
const LONGEST_LINE = limits.codeOutput + MiB
const CUT_OFF =
  '[Interrupted, as the sandbox was paused or removed, or its interpreter ended. Check before you run it again.]'

/** A line of the interpreter's answer. A result's `text` is whatever the code made it. */
const Message = z.object({
  type: z.string(),
  text: z.string().catch(''),
  png: z.string().catch(''),
  jpeg: z.string().catch(''),
  name: z.string().catch(''),
  value: z.string().catch(''),
  traceback: z.string().catch(''),
})
type Message = z.infer<typeof Message>

async function* messagesIn({ body }: Response): AsyncGenerator<Message> {
  let [pieces, length]: [Uint8Array[], number] = [[], 0]
  for await (let bytes of body ?? []) {
    for (let end = bytes.indexOf(0x0a); end >= 0; end = bytes.indexOf(0x0a)) {
      const line = Buffer.concat([...pieces, bytes.subarray(0, end)])
      yield parse(Message, parseJson(line, "the interpreter's answer"), 'answer')
      ;[pieces, length, bytes] = [[], 0, bytes.subarray(end + 1)]
    }
    pieces.push(bytes)
    length += bytes.length
    if (length > LONGEST_LINE) throw new BerthError('too_large', 'one output was too large; write it to a file instead')
  }
}

/** What a cell has printed and drawn so far. */
class Cell {
  readonly output = new Output()
  readonly images: Block[] = []
  hasFailed = false
  #imageBytes = 0

  take(message: Message): void {
    const { type, text, png, jpeg, name, value, traceback } = message
    if (type === 'stdout' || type === 'stderr') this.output.add(Buffer.from(text))
    else if (type === 'error') this.fail(stripVTControlCharacters(traceback) || `${name}: ${value}`)
    else if (type !== 'result') return
    else if (png || jpeg) this.#draw(Buffer.from(png || jpeg, 'base64'), png ? 'image/png' : 'image/jpeg')
    else this.output.addLine(text)
  }

  fail(why: string): void {
    this.hasFailed = true
    this.output.addLine(why)
  }

  #draw(image: Buffer, mimeType: string): void {
    const fits = this.images.length < MOST_IMAGES && this.#imageBytes + image.length <= IMAGE_BYTES
    if (fits) {
      this.#imageBytes += image.length
      this.images.push({ type: 'image', data: image.toString('base64'), mimeType })
    }
    const bound = `one answer holds ${MOST_IMAGES} images and ${IMAGE_BYTES / MiB} MiB`
    this.output.addLine(fits ? `[Image ${this.images.length}.]` : `[An image was left out, as ${bound}.]`)
  }
}

function noInterpreter(template: string): BerthError {
  const message =
    template === CODE_INTERPRETER
      ? "the sandbox's interpreter is not running. Try once more, and then create a new sandbox."
      : `this sandbox is from the template ${template}, which runs no code interpreter. ` +
        `Use run_command, or create a sandbox from "${CODE_INTERPRETER}".`
  return new BerthError('wrong_state', message)
}

export const run_code = tool({
  title: 'Run code',
  description:
    `Runs code as a notebook cell does, in a sandbox from the template "${CODE_INTERPRETER}". ` +
    'Variables and imports last between calls. Returns what it printed, the value of its last expression, ' +
    'and matplotlib figures as images.',
  inputSchema: z.strictObject({
    sandbox: sandboxId,
    code: z.string(),
    language: z.enum(['python', 'javascript', 'typescript', 'bash']).default('python'),
    timeout_seconds: timeoutSeconds,
  }),
  annotations: effects.runsAnything,
  async run({ sandbox: id, code, language, timeout_seconds: seconds }, call) {
    const sandbox = await enter(call, id, seconds)
    const cell = new Cell()
    // The interpreter interrupts the code of a client that leaves.
    const [timeout, done] = [AbortSignal.timeout(seconds * SECOND), new AbortController()]
    const signal = AbortSignal.any([call.signal, timeout, done.signal])
    try {
      const body = JSON.stringify({ code, language })
      for await (const message of messagesIn(
        await sandbox.send(INTERPRETER_PORT, '/execute', { method: 'POST', body, signal }),
      ))
        cell.take(message)
    } catch (error) {
      if (hasCode(error, 'port_closed'))
        throw noInterpreter((await call.client.call('GET /sandboxes/{id}', { id })).template)
      if (error instanceof BerthError || call.signal.aborted) throw error
      cell.fail(
        timeout.aborted ? `[Interrupted after ${seconds} s. Raise timeout_seconds if it needs longer.]` : CUT_OFF,
      )
    } finally {
      done.abort()
    }
    const shown = (await cell.output.show(sandbox)) || '[It ran, with no output.]'
    return { content: [text(shown), ...cell.images], isError: cell.hasFailed }
  },
})
