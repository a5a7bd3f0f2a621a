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

/** About what a message costs in memory beyond its text. */
const PER_MESSAGE = 100

/** The bytes of whole messages and answers that the edge holds, by sandbox. */
const held = new Map<string, number>()

/** One HTTP request to a sandbox, and the operation that serves it. That closes when the response does. */
export class Exchange {
  #held: number | undefined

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

  /** Counts bytes against the sandbox's share of the edge's memory, until `release` or the end of the response. */
  hold(bytes: number): void {
    const total = (held.get(this.caller.sandbox) ?? 0) + bytes
    if (total > limits.heldPerSandbox || isGone(this.response)) {
      throw new BerthError('limit_reached', 'too many large requests to this sandbox are under way; send fewer at once')
    }
    if (this.#held === undefined) this.response.on('close', () => this.release())
    this.#held = (this.#held ?? 0) + bytes
    held.set(this.caller.sandbox, total)
  }

  release(): void {
    const left = (held.get(this.caller.sandbox) ?? 0) - (this.#held ?? 0)
    if (left > 0) held.set(this.caller.sandbox, left)
    else held.delete(this.caller.sandbox)
    this.#held &&= 0
  }

  /** Every message up to the stream's end. */
  async collect<T>(operation: Operation, schema: z.ZodType<T>): Promise<T[]> {
    const messages: T[] = []
    await readToEnd(operation, (record) => {
      const cost = record.payload.length + PER_MESSAGE
      if ((this.#held ?? 0) + cost > limits.heldPerSandbox) {
        throw new BerthError(
          'too_large',
          `the answer is over ${limits.heldPerSandbox / MiB} MiB; ask for less at a time`,
        )
      }
      this.hold(cost)
      messages.push(messageIn(schema, record))
    })
    return messages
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
