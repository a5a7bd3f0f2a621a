import { BerthError, type ErrorCode, errorCodes, messageOf } from '../common/errors.ts'
import { limits } from '../common/limits.ts'
import type { Answer, Part, RouteName } from '../edge/berth/routes.ts'
import { partOfBody } from './body.ts'
import type { E2bRoutes } from './e2b-routes.ts'

// This folder runs in browsers too. From the server's folders it takes types alone.

type Parameters<Path> = Path extends `${string}{${infer Name}}${infer Rest}`
  ? Record<Name, string> & Parameters<Rest>
  : unknown

/** The values for the path's parameters by their names, with the query and the body. */
type Call<Name, Query, Body> = Parameters<Name> & { query?: Query; body?: Body | Blob; signal?: AbortSignal }
type CallArguments<Call> = Record<string, never> extends Call ? [call?: Call] : [call: Call]
type AnyCall = { query?: unknown; body?: unknown; signal?: AbortSignal }

export type Sending = Pick<RequestInit, 'method' | 'body' | 'signal'> & { headers?: Record<string, string> }

export function queryString(query: unknown): string {
  const given = Object.entries(query ?? {}).filter(([, value]) => value !== undefined)
  return given.length > 0 ? `?${new URLSearchParams(Object.fromEntries(given))}` : ''
}

/** Berth's routes name the reason. A sandbox's calls give only a status. */
async function failureOf(response: Response): Promise<BerthError> {
  const body = partOfBody(response, limits.headers).then((bytes) => JSON.parse(new TextDecoder().decode(bytes)))
  const { reason, message } = Object(await body.catch(() => undefined))
  const codes = Object.keys(errorCodes) as ErrorCode[]
  const code = codes.find((code) => code === reason) ?? codes.find((code) => errorCodes[code].http === response.status)
  if (code && typeof message === 'string') return new BerthError(code, message)
  return new BerthError(
    'protocol',
    `${new URL(response.url).origin} answered ${response.status}, and not as Berth does`,
  )
}

/** The server could not be reached, or the connection to it broke. */
export class NoAnswer extends BerthError {
  constructor(url: string, why: string) {
    super('no_answer', `no answer from ${url}: ${why}`)
  }
}

/** A server and a key. Every failure is a `BerthError`, apart from the caller's own abort. */
export class BerthClient {
  readonly url: string

  constructor(
    url: string,
    readonly key: string,
  ) {
    this.url = url.replace(/\/+$/, '')
  }

  /** One of Berth's own routes: `call('POST /sandboxes/{id}/move', { id, body: { worker } })`. */
  call<Name extends RouteName>(
    name: Name,
    ...[call]: CallArguments<Call<Name, Part<Name, 'query', 'input'>, Part<Name, 'body', 'input'>>>
  ): Promise<Answer<Name>> {
    return this.#request('/berth/v1', name, call)
  }

  /** One of E2B's REST routes. */
  e2b<Name extends keyof E2bRoutes>(
    name: Name,
    ...[call]: CallArguments<Call<Name, E2bRoutes[Name]['query'], E2bRoutes[Name]['body']>>
  ): Promise<E2bRoutes[Name]['answer']> {
    return this.#request('', name, call)
  }

  /** Every sandbox of the tenant, newest first. */
  async *sandboxes(signal?: AbortSignal) {
    let nextToken: string | undefined
    do {
      const page = await this.call('GET /sandboxes', { query: { limit: 1000, nextToken }, signal })
      yield* page.sandboxes
      nextToken = page.nextToken
    } while (nextToken)
  }

  /** A request that succeeded. It carries no key but what `headers` gives it. */
  async send(path: string, sending: Sending & { decompress?: false }): Promise<Response> {
    // Moves, drains and commands take as long as they take, so Bun's own deadline is off.
    const init = { ...sending, redirect: 'error', duplex: 'half', timeout: false } as RequestInit
    const response = await fetch(this.url + path, init).catch((error) => {
      throw sending.signal?.aborted ? error : new NoAnswer(this.url, messageOf(error))
    })
    if (!response.ok) throw await failureOf(response)
    return response
  }

  async #request<T>(prefix: string, name: string, call: AnyCall = {}): Promise<T> {
    const [method, pattern = ''] = name.split(' ')
    const path = pattern.replaceAll(/\{(\w+)\}/g, (_, parameter) => segment(parameter, Reflect.get(call, parameter)))
    const { query, body, signal } = call
    const sending = { method, signal, body: body instanceof Blob ? body : JSON.stringify(body) }
    const headers = { 'x-api-key': this.key }
    const response = await this.send(prefix + path + queryString(query), { ...sending, headers })
    const text = await response.text()
    return response.headers.get('content-type')?.includes('json') ? JSON.parse(text) : ((text || undefined) as T)
  }
}

/** URLs resolve dots even when they are escaped, which would make it another route. */
export function segment(name: string, value: string): string {
  if (/^\.{0,2}$/.test(value)) throw new BerthError('invalid_argument', `${JSON.stringify(value)} is no valid ${name}`)
  return encodeURIComponent(value)
}
