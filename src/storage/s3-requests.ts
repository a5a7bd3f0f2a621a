import { setTimeout as sleep } from 'node:timers/promises'
import { AwsV4Signer } from 'aws4fetch'
import { BerthError, messageOf } from '../common/errors.ts'
import { KiB, SECOND } from '../common/limits.ts'
import { NOTHING } from './blobs.ts'
import { sha256 } from './digest.ts'
import type { S3Settings } from './s3-settings.ts'

/** The longest silence. An upload's progress cannot be seen, so it also gets what it needs at the slowest rate. */
const PATIENCE = 5 * SECOND
const SLOWEST_BYTES_PER_MS = (512 * KiB) / SECOND
const TRIES = 5
const FIRST_PAUSE = 100

export interface S3Request {
  method: 'GET' | 'HEAD' | 'PUT' | 'DELETE'
  /** Relative to the bucket. */
  path: string
  headers?: Record<string, string>
  body?: Buffer
}

interface S3Answer {
  status: number
  etag: string | undefined
  body: Buffer
  /** S3's name for the error, if it is one. */
  code: string | undefined
}

const isPassing = ({ status }: S3Answer) => [408, 409, 429].includes(status) || (status >= 500 && status !== 501)

const ADVICE: Record<string, string> = {
  NoSuchBucket: 'create the bucket, or correct --store',
  InvalidAccessKeyId: 'check AWS_ACCESS_KEY_ID',
  SignatureDoesNotMatch: 'check AWS_SECRET_ACCESS_KEY',
  ExpiredToken: 'check AWS_SESSION_TOKEN',
  AccessDenied: 'AWS_ACCESS_KEY_ID must be allowed to list, get, put and delete there',
  PermanentRedirect: 'check AWS_REGION',
  AuthorizationHeaderMalformed: 'check AWS_REGION',
  RequestTimeTooSkewed: "check this machine's clock",
}

/** Signed requests that end in a bounded time. Every failure is `unavailable`: none says that the data is bad. */
export class S3Requests {
  readonly #signingKeys = new Map<string, ArrayBuffer>()

  constructor(private readonly settings: S3Settings) {}

  /** Returns a success, or a refusal that the caller `expects`. */
  async send(request: S3Request, expects: (answer: S3Answer) => boolean = () => false): Promise<S3Answer> {
    const lastStart = performance.now() + PATIENCE
    for (let tries = 1; ; tries++) {
      const answer = await this.#try(request).catch(messageOf)
      const isAnswer = typeof answer !== 'string'
      if (isAnswer && (answer.status < 300 || expects(answer))) return answer
      if ((isAnswer && !isPassing(answer)) || tries === TRIES || (tries > 1 && performance.now() > lastStart))
        throw this.failure(isAnswer ? refusalIn(answer) : `cannot be reached: ${answer}`)
      await sleep(FIRST_PAUSE * 2 ** tries * Math.random())
    }
  }

  failure(what: string): BerthError {
    const { name, url } = this.settings
    return new BerthError('unavailable', `the store ${name} at ${new URL(url).origin} ${what}`)
  }

  async #try({ method, path, headers, body }: S3Request): Promise<S3Answer> {
    const { url, region, credentials, ca } = this.settings
    // The server must not acknowledge what was spoilt on the way. TLS sees to that with no further hashing.
    const checksum = body && url.startsWith('https:') ? 'UNSIGNED-PAYLOAD' : await sha256(body ?? NOTHING)
    const signed = await new AwsV4Signer({
      ...credentials,
      service: 's3',
      region,
      cache: this.#signingKeys,
      method,
      url: url + path,
      headers: { ...headers, 'x-amz-content-sha256': checksum },
    }).sign()

    const controller = new AbortController()
    const allow = (ms: number) => setTimeout(() => controller.abort(new Error('it did not answer in time')), ms)
    let timer = allow(PATIENCE + (body?.length ?? 0) / SLOWEST_BYTES_PER_MS)
    try {
      const response = await fetch(signed.url, {
        method,
        headers: signed.headers,
        body: body as Buffer<ArrayBuffer> | undefined,
        signal: controller.signal,
        redirect: 'manual',
        proxy: false,
        tls: ca ? { ca } : undefined,
      })
      clearTimeout(timer)
      timer = allow(PATIENCE)
      const pieces: Uint8Array[] = []
      for await (const piece of response.body ?? []) {
        pieces.push(piece)
        timer.refresh()
      }
      const bytes = Buffer.concat(pieces)
      const code = response.ok ? undefined : /<Code>(\w{1,64})</.exec(bytes.toString())?.[1]
      return { status: response.status, etag: response.headers.get('etag') ?? undefined, body: bytes, code }
    } finally {
      clearTimeout(timer)
    }
  }
}

function refusalIn({ status, code = '' }: S3Answer): string {
  const refusal = `answered ${status} ${code}`.trim()
  return Object.hasOwn(ADVICE, code) ? `${refusal}; ${ADVICE[code]}` : refusal
}
