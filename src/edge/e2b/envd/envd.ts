import type { IncomingMessage, ServerResponse } from 'node:http'
import { cutShort } from '../../../channels/http-forward.ts'
import { BerthError, errorCodes } from '../../../common/errors.ts'
import type { Log } from '../../../common/log.ts'
import type { Caller } from '../../../control/authority.ts'
import type { ControlPlane } from '../../../control/control-plane.ts'
import type { Router } from '../../../routing/router.ts'
import type { CallerOperation } from '../../../wire/operations.ts'
import { notBuilt } from '../../api.ts'
import { discardBody } from '../../request-body.ts'
import { noteOn } from '../../request-log.ts'
import { reported, sendError } from '../../responses.ts'
import type { Method } from './connect.ts'
import { allowAnyOrigin } from './cross-origin.ts'
import { download } from './download.ts'
import { Exchange } from './exchange.ts'
import { filesystemService } from './filesystem-service.ts'
import { processService } from './process-service.ts'
import { SignedUrls } from './signed-urls.ts'
import { upload } from './upload.ts'

const methods = new Map<string, Method>([
  ...Object.entries(processService).map(([name, method]) => [`/process.Process/${name}`, method] as const),
  ...Object.entries(filesystemService).map(([name, method]) => [`/filesystem.Filesystem/${name}`, method] as const),
])

type Target = { sandbox: string | undefined }

function callerOf({ headers }: IncomingMessage, { sandbox }: Target): Caller {
  if (!sandbox) throw new BerthError('invalid_argument', 'name the sandbox in the E2b-Sandbox-Id header')
  return { sandbox, token: String(headers['x-access-token'] ?? '') }
}

/** Serves what E2B's clients send to a sandbox, as operations on its agent. */
export class Envd {
  readonly #signedUrls: SignedUrls

  constructor(
    private readonly router: Router,
    private readonly control: Pick<ControlPlane, 'authority' | 'rates'>,
    private readonly log: Log,
  ) {
    this.#signedUrls = new SignedUrls(control.authority)
  }

  async serve(request: IncomingMessage, response: ServerResponse, target: Target): Promise<void> {
    const [path = '', query = ''] = (request.url ?? '').split(/\?(.*)/s)
    const method = methods.get(path)
    if (method || path === '/files' || path === '/health') noteOn(request).route = `sandbox ${path}`
    try {
      if (allowAnyOrigin(request, response)) return
      if (method) await this.#call(method, request, response, callerOf(request, target))
      else if (path === '/files') await this.#transfer(request, response, target, new URLSearchParams(query))
      else if (path === '/health') {
        const exchange = await this.#admit('ping', request, response, callerOf(request, target))
        await exchange.ask('ping', {})
        response.writeHead(204).end()
      } else throw notBuilt(`the sandbox call ${path}`)
    } catch (cause) {
      const error = reported(cause, request, this.log)
      const code = errorCodes[error.code].http
      if (response.headersSent) cutShort(response)
      else if (method && error.code !== 'sandbox_gone') method.refuse(response, error)
      else sendError(response, error, { code, message: error.message })
    } finally {
      if (!request.complete) discardBody(request)
    }
  }

  /** Refuses a stranger, or a tenant that is over its rate, before the body is read. */
  async #admit(operation: CallerOperation, request: IncomingMessage, response: ServerResponse, caller: Caller) {
    const { sandbox, tenant } = await this.router.screen(caller, operation)
    const note = noteOn(request)
    note.sandbox = sandbox
    note.tenant = tenant
    if (tenant) this.control.rates.take(tenant)
    return new Exchange(request, response, { sandbox, token: caller.token, requestId: note.requestId }, this.router)
  }

  async #call(method: Method, request: IncomingMessage, response: ServerResponse, caller: Caller): Promise<void> {
    const { 'content-encoding': encoding = 'identity', 'content-type': type } = request.headers
    if (request.method !== 'POST' || type?.split(';')[0] !== method.contentType || encoding !== 'identity') {
      throw new BerthError('unsupported_media', `this call takes an uncompressed POST of ${method.contentType}`)
    }
    await method.serve(await this.#admit(method.operation, request, response, caller))
  }

  async #transfer(request: IncomingMessage, response: ServerResponse, target: Target, query: URLSearchParams) {
    const isUpload = request.method === 'POST'
    if (!isUpload && request.method !== 'GET') throw notBuilt(`${request.method} on /files`)
    const path = query.get('path') ?? undefined
    const user = query.get('username') || undefined
    if (path?.includes('\0')) throw new BerthError('invalid_argument', 'a path cannot hold a NUL byte')

    const signer = query.has('signature') && (await this.#signedUrls.callerOf(query, isUpload ? 'write' : 'read'))
    if (signer && signer.sandbox !== (target.sandbox ?? signer.sandbox))
      throw new BerthError('unauthenticated', 'invalid signature')
    if (!signer && !target.sandbox)
      throw new BerthError('unauthenticated', 'this needs a signature, or a sandbox and its access token')
    const exchange = await this.#admit(
      isUpload ? 'writeFiles' : 'readFile',
      request,
      response,
      signer || callerOf(request, target),
    )
    if (isUpload) return upload(exchange, { path, user })
    if (!path) throw new BerthError('invalid_argument', 'name the file in the path parameter')
    return download(exchange, { path, user })
  }
}
