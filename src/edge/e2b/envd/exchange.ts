import type { IncomingMessage, ServerResponse } from 'node:http'
import type { z } from 'zod'
import { BerthError } from '../../../common/errors.ts'
import { limits, MiB } from '../../../common/limits.ts'
import { parse } from '../../../common/parse.ts'
import type { Caller } from '../../../control/authority.ts'
import type { Operation } from '../../../routing/operation.ts'
import type { Router } from '../../../routing/router.ts'
import type { Arguments, CallerOperation } from '../../../wire/operations.ts'
import { jsonIn, readToEnd, type StreamRecord } from '../../../wire/stream.ts'
import { isGone } from '../../responses.ts'

/** A guest is hostile, so all that it says is checked. */
export const checked = <T>(schema: z.ZodType<T>, value: unknown): T =>
  parse(schema, value, "answer from the sandbox's agent", 'protocol')

export const messageIn = <T>(schema: z.ZodType<T>, record: StreamRecord): T => checked(schema, jsonIn(record))

/** Every message up to the stream's end. */
export async function collect<T>(operation: Operation, schema: z.ZodType<T>): Promise<T[]> {
  const messages: T[] = []
  let bytes = 0
  await readToEnd(operation, (record) => {
    bytes += record.payload.length + PER_MESSAGE
    if (bytes > limits.collectedReply) {
      throw new BerthError('too_large', `the answer is over ${limits.collectedReply / MiB} MiB; ask for less at a time`)
    }
    messages.push(messageIn(schema, record))
  })
  return messages
}

/** About what a message costs in memory beyond its text. */
const PER_MESSAGE = 100

/** One HTTP request to a sandbox, and the operation that serves it. That closes when the response does. */
export class Exchange {
  constructor(
    readonly request: IncomingMessage,
    readonly response: ServerResponse,
    readonly caller: Caller,
    private readonly router: Router,
  ) {}

  header(name: string): string | undefined {
    const value = this.request.headers[name]
    return Array.isArray(value) ? value.join(', ') : value
  }

  screen(name: CallerOperation): Promise<unknown> {
    return this.router.screen(this.caller, name)
  }

  open<Name extends CallerOperation>(name: Name, args: Arguments[Name]): Operation {
    if (isGone(this.response)) throw new BerthError('unavailable', 'the client has gone')
    const operation = this.router.open(this.caller, name, args)
    this.response.on('close', () => operation.close())
    return operation
  }

  /** For an operation that answers with a result alone. */
  ask<Name extends CallerOperation>(name: Name, args: Arguments[Name]): Promise<unknown> {
    return readToEnd(this.open(name, args))
  }
}
