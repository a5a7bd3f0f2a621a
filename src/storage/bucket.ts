import { z } from 'zod'
import { MiB } from '../common/limits.ts'
import { type Page, pageOf, type VersionedBlobs } from './blobs.ts'
import { type S3Request, S3Requests } from './s3-requests.ts'
import type { S3Settings } from './s3-settings.ts'
import { UploadQueue } from './upload-queue.ts'

const MOST_KEYS = 1000
const TAKEN = 412
const NOT_IMPLEMENTED = 501

/** XML does not tell one element from a list of one. */
const several = <Item extends z.ZodType>(item: Item) => z.preprocess((value) => [value ?? []].flat(), z.array(item))

const Listing = z.object({
  ListBucketResult: z.object({
    Contents: several(z.object({ Key: z.string() })),
    CommonPrefixes: several(z.object({ Prefix: z.string() })),
    NextContinuationToken: z.string().optional(),
  }),
})

/** Blobs in an S3 store. */
export class Bucket implements VersionedBlobs {
  readonly name: string
  readonly #prefix: string
  readonly #requests: S3Requests
  readonly #uploads = new UploadQueue()

  constructor(settings: S3Settings) {
    this.name = settings.name
    this.#prefix = settings.prefix
    this.#requests = new S3Requests(settings)
  }

  /** Only S3's own word makes a blob absent. A missing bucket, or a proxy's 404, does not. */
  async get(key: string): Promise<Buffer | undefined> {
    const { code, body } = await this.#requests.send(this.#to('GET', key), ({ code }) => code === 'NoSuchKey')
    return code ? undefined : body
  }

  async put(key: string, body: Buffer): Promise<string> {
    const send = () => this.#requests.send({ ...this.#to('PUT', key), body })
    return (await (body.length < MiB ? send() : this.#uploads.run(send))).etag ?? ''
  }

  async putIfAbsent(key: string, body: Buffer): Promise<Buffer> {
    const request = { ...this.#to('PUT', key), body, headers: { 'if-none-match': '*' } }
    const { status } = await this.#requests.send(request, ({ status }) => [TAKEN, NOT_IMPLEMENTED].includes(status))
    if (status < 300) return body
    const standing = await this.get(key)
    if (!standing) await this.put(key, body)
    return standing ?? body
  }

  async version(key: string): Promise<string | undefined> {
    const { status, etag = '' } = await this.#requests.send(this.#to('HEAD', key), ({ status }) => status === 404)
    return status === 404 ? undefined : etag
  }

  async remove(key: string): Promise<void> {
    await this.#requests.send(this.#to('DELETE', key), ({ code }) => code === 'NoSuchKey')
  }

  async list(folder: string, { after = '', limit = Infinity }: Page = {}): Promise<string[]> {
    const prefix = `${this.#prefix}${folder}/`
    const query = new URLSearchParams({ 'list-type': '2', delimiter: '/', prefix })
    query.set('max-keys', String(Math.min(limit, MOST_KEYS)))
    if (after) query.set('start-after', prefix + after)
    const names = new Set<string>()
    // S3 may cut a page short, even to nothing.
    while (names.size < limit) {
      const { Contents, CommonPrefixes, NextContinuationToken } = await this.#listing(query)
      for (const key of [...Contents.map(({ Key }) => Key), ...CommonPrefixes.map(({ Prefix }) => Prefix)]) {
        const name = key.slice(prefix.length).replace(/\/$/, '')
        if (name > after) names.add(name)
      }
      if (!NextContinuationToken) break
      query.set('continuation-token', NextContinuationToken)
    }
    return pageOf([...names], { limit })
  }

  async #listing(query: URLSearchParams) {
    const { body } = await this.#requests.send({ method: 'GET', path: `?${query}` })
    try {
      return Listing.parse(Bun.XML.parse(body.toString())).ListBucketResult
    } catch {
      throw this.#requests.failure('does not answer as S3 does; check AWS_ENDPOINT_URL')
    }
  }

  #to(method: S3Request['method'], key: string): S3Request {
    return { method, path: this.#prefix + key }
  }
}
