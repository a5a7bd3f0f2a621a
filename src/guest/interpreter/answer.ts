import type { ServerResponse } from 'node:http'
import { limits, MINUTE, MiB } from '../../common/limits.ts'
import type { Call, Context } from './context.ts'
import { type Emit, failure } from './kernel.ts'

/** Node's and Bun's `fetch` give up on a body that is silent for five minutes. Clients skip types they do not know. */
const KEEPALIVE_EVERY = 4 * MINUTE

const TOO_FAST = failure(
  'OutputTooLarge',
  `the code was interrupted, as its output was ${limits.codeBacklog / MiB} MiB ahead of the client`,
)

/** Runs a call and streams its outputs, a line of JSON each. A client that leaves has its code interrupted. */
export async function answer(response: ServerResponse, context: Context, cell: Pick<Call, 'code' | 'env'>) {
  const abandon = new AbortController()
  let backlog = 0
  const send = (message: object) => {
    const line = Buffer.from(`${JSON.stringify(message)}\n`)
    backlog += line.length
    response.write(line, () => (backlog -= line.length))
  }
  const emit: Emit = (output) => {
    if (abandon.signal.aborted) return
    if (backlog <= limits.codeBacklog) return send(output)
    send(TOO_FAST)
    abandon.abort()
  }

  response.on('close', () => abandon.abort())
  const done = context.execute({ ...cell, emit, abandoned: abandon.signal })
  // A client's timeout for the code starts with the headers.
  response.writeHead(200, { 'content-type': 'application/x-ndjson' }).flushHeaders()
  const keepalive = setInterval(send, KEEPALIVE_EVERY, { type: 'keepalive' })
  await done
  clearInterval(keepalive)
  response.end(`${JSON.stringify({ type: 'end_of_execution' })}\n`)
}
