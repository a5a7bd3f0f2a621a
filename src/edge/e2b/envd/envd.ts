import type { IncomingMessage, ServerResponse } from 'node:http'
import { cutShort } from '../../../channels/http-forward.ts'
import { BerthError, errorCodes } from '../../../common/errors.ts'
import type { Log } from '../../../common/log.ts'
import type { Authority } from '../../../control/authority.ts'
import type { Router } from '../../../routing/router.ts'
import { notBuilt } from '../../api.ts'
import { discardBody } from '../../request-body.ts'
import { reported, sendJson } from '../../responses.ts'
import { type Method, sendUnaryError } from './connect.ts'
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

/** Serves what E2B's clients send to a sandbox, as operations on its agent. */
export class Envd {
  readonly #signedUrls: SignedUrls

  constructor(
    private readonly router: Router,
    authority: Authority,
    private readonly log: Log,
  ) {
    this.#signedUrls = new SignedUrls(authority)
  }

  async serve(request: IncomingMessage, response: ServerResponse, target: Target): Promise<void> {
    const [path = '', query = ''] = (request.url ?? '').split(/\?(.*)/s)
    const method = methods.get(path)
    try {
      if (allowAnyOrigin(request, response)) return
      if (method) await this.#call(method, this.#exchange(request, response, target))
      else if (path === '/files') await this.#transfer(request, response, target, new URLSearchParams(query))
      else if (path === '/health') {
        await this.#exchange(request, response, target).ask('ping', {})
        response.writeHead(204).end()
      } else throw notBuilt(`the sandbox call ${path}`)
    } catch (cause) {
      const error = reported(cause, this.log)
      const code = errorCodes[error.code].http
      if (response.headersSent) cutShort(response)
      else if (method && error.code !== 'sandbox_gone') sendUnaryError({ response }, error)
      else sendJson(response, code, { code, message: error.message })
    } finally {
      if (!request.complete) discardBody(request)
    }
  }

  #exchange(request: IncomingMessage, response: ServerResponse, { sandbox }: Target): Exchange {
    if (!sandbox) throw new BerthError('invalid_argument', 'name the sandbox in the E2b-Sandbox-Id header')
    return new Exchange(
      request,
      response,
      { sandbox, token: String(request.headers['x-access-token'] ?? '') },
      this.router,
    )
  }

  async #call(method: Method, exchange: Exchange): Promise<void> {
    const isPlain = (exchange.header('content-encoding') ?? 'identity') === 'identity'
    if (
      exchange.request.method !== 'POST' ||
      exchange.header('content-type')?.split(';')[0] !== method.contentType ||
      !isPlain
    ) {
      throw new BerthError('unsupported_media', `this call takes an uncompressed POST of ${method.contentType}`)
    }
    await exchange.screen(method.operation)
    await method.serve(exchange)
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
    const exchange = signer
      ? new Exchange(request, response, signer, this.router)
      : this.#exchange(request, response, target)
    if (isUpload) return upload(exchange, { path, user })
    if (!path) throw new BerthError('invalid_argument', 'name the file in the path parameter')
    return download(exchange, { path, user })
  }
}
