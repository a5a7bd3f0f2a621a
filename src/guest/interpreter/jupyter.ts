import { stripVTControlCharacters } from 'node:util'
import { z } from 'zod'
import { type Emit, OUTPUT_TOO_LARGE, type Output, printed } from './kernel.ts'
import type { Message } from './zmtp.ts'

const DELIMITER = Buffer.from('<IDS|MSG>')
const NO_SIGNATURE = Buffer.alloc(0)

/** The clients' names for media types. Any other goes under `extra`. */
const FORMATS = new Map([
  ['text/plain', 'text'],
  ['text/html', 'html'],
  ['text/markdown', 'markdown'],
  ['text/latex', 'latex'],
  ['image/svg+xml', 'svg'],
  ['image/png', 'png'],
  ['image/jpeg', 'jpeg'],
  ['application/pdf', 'pdf'],
  ['application/json', 'json'],
  ['application/javascript', 'javascript'],
  ['application/vnd.berth.data+json', 'data'],
  ['application/vnd.berth.chart+json', 'chart'],
])

const result = (is_main_result: boolean) =>
  z.object({ data: z.record(z.string(), z.unknown()) }).transform(({ data }): Output => {
    const entries = Object.entries(data)
    const known = entries.flatMap(([type, value]) => (FORMATS.has(type) ? [[FORMATS.get(type), value]] : []))
    const others = entries.filter(([type]) => !FORMATS.has(type))
    const extra = others.length > 0 ? Object.fromEntries(others) : undefined
    return { type: 'result', is_main_result, ...Object.fromEntries(known), extra }
  })

/** What each kind of published message means to a client. */
const OUTPUTS: Record<string, z.ZodType<Output>> = {
  execute_result: result(true),
  display_data: result(false),
  update_display_data: result(false),
  stream: z
    .object({ name: z.enum(['stdout', 'stderr']), text: z.string() })
    .transform(({ name, text }) => printed(name, text)),
  error: z.object({ ename: z.string(), evalue: z.string(), traceback: z.array(z.string()) }).transform(
    ({ ename, evalue, traceback }): Output => ({
      type: 'error',
      name: ename,
      value: evalue,
      traceback: stripVTControlCharacters(traceback.join('\n')),
    }),
  ),
}

/** The code in a kernel can publish anything. */
function fieldsOf(part: Buffer | undefined): Record<string, unknown> {
  try {
    return Object(JSON.parse(String(part)))
  } catch {
    return {}
  }
}

/** Jupyter's messaging protocol, one request at a time. */
export class JupyterSession {
  readonly #welcome = Promise.withResolvers<void>()
  /** Nothing that the kernel publishes from then on is missed. */
  readonly welcomed = this.#welcome.promise
  #requests = 0
  #current: { id: string; emit: Emit; finish(): void } | undefined

  constructor(private readonly send: (parts: Buffer[]) => void) {}

  /** Settles when the kernel is idle again. */
  request(msg_type: string, content: object, metadata: object, emit: Emit): Promise<void> {
    const id = `berth-${++this.#requests}`
    const header = { msg_id: id, msg_type, session: 'berth', username: 'berth', date: new Date(), version: '5.3' }
    const parts = [header, {}, metadata, content].map((part) => Buffer.from(JSON.stringify(part)))
    this.send([DELIMITER, NO_SIGNATURE, ...parts])
    return new Promise((finish) => {
      this.#current = { id, emit, finish }
    })
  }

  receive(message: Message): void {
    const [header, parent, , body] = message.slice(message.findIndex((part) => part?.equals(DELIMITER)) + 2)
    const type = String(fieldsOf(header).msg_type)
    if (type === 'iopub_welcome') this.#welcome.resolve()
    const current = this.#current
    if (!current || fieldsOf(parent).msg_id !== current.id) return
    if (type === 'status' && fieldsOf(body).execution_state === 'idle') {
      this.#current = undefined
      current.finish()
    } else if (Object.hasOwn(OUTPUTS, type)) {
      const output = body ? OUTPUTS[type]?.safeParse(fieldsOf(body)).data : OUTPUT_TOO_LARGE
      if (output) current.emit(output)
    }
  }
}
