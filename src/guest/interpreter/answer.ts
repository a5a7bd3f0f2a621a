import type { ServerResponse } from 'node:http'
import { limits, MINUTE, MiB } from '../../common/limits.ts'
import type { Call, Context } from './context.ts'
import { type Emit, failure } from './kernel.ts'

/** Node's and Bun's `fetch` give up on a body that is silent for five minutes. Clients skip types they do not know. */
const KEEPALIVE_EVERY = 4 * MINUTE

/** Each write is a trip through every hop, so a call that ends within this many milliseconds is answered in one. */
const BRIEF_CALL = 50
const HEADERS = { 'content-type': 'application/x-ndjson' }

const TOO_FAST = failure(
  'OutputTooLarge',
  `the code was interrupted, as its output was ${limits.codeBacklog / MiB} MiB ahead of the client`,
)

const lineOf = (message: object) => Buffer.from(`${JSON.stringify(message)}\n`)

/** Runs a call and streams its outputs, a line of JSON each. A client that leaves has its code interrupted. */
export async function answer(response: ServerResponse, context: Context, cell: Pick<Call, 'code' | 'env'>) {
  const abandon = new AbortController()
  let backlog = 0
  let held: Buffer[] | undefined = []
  const write = (bytes: Buffer) => response.write(bytes, () => (backlog -= bytes.length))
  const send = (message: object) => {
    const line = lineOf(message)
    backlog += line.length
    if (held) held.push(line)
    else write(line)
  }
  const emit: Emit = (output) => {
    if (abandon.signal.aborted) return
    if (backlog <= limits.codeBacklog) return send(output)
    send(TOO_FAST)
    abandon.abort()
  }

  response.on('close', () => abandon.abort())
  const done = context.execute({ ...cell, emit, abandoned: abandon.signal })
  let timer = setTimeout(() => {
    // A client's timeout for the code starts with the headers.
    response.writeHead(200, HEADERS).flushHeaders()
    for (const line of held ?? []) write(line)
    held = undefined
    timer = setInterval(send, KEEPALIVE_EVERY, { type: 'keepalive' })
  }, BRIEF_CALL)
  await done
  clearTimeout(timer)
  const rest = Buffer.concat([...(held ?? []), lineOf({ type: 'end_of_execution' })])
  if (held) response.writeHead(200, { ...HEADERS, 'content-length': rest.length })
  response.end(rest)
}
