import { createHash } from 'node:crypto'
import { BerthError } from '../common/errors.ts'
import { HOUR, KiB, limits, MiB } from '../common/limits.ts'
import type { ApiKey } from '../control/api-keys.ts'
import { isSameSecret } from '../control/authority.ts'
import { requireRoom } from './allowance.ts'
import { type BuildParts, storeOf } from './parts.ts'

/** In base64, a part fits in a frame. */
const PART_BYTES = 720 * KiB
const PARTS_AT_ONCE = 4
const PERMIT_LIFE = HOUR
/** It counts no more, and the next sweep removes its parts. */
const DISCARDED = { size: null, digest: null, used_at: 0 }

interface Upload {
  id: string
  size: number
  digest: string
}

async function* inParts(body: AsyncIterable<Buffer>): AsyncGenerator<Buffer> {
  let [pending, length] = [[] as Buffer[], 0]
  for await (const bytes of body) {
    pending.push(bytes)
    for (length += bytes.length; length >= PART_BYTES; length -= PART_BYTES) {
      const joined = pending.length === 1 ? (pending[0] as Buffer) : Buffer.concat(pending)
      pending = [joined.subarray(PART_BYTES)]
      yield joined.subarray(0, PART_BYTES)
    }
  }
  if (length > 0) yield Buffer.concat(pending)
}

/** A tenant's files for its builds, kept in the store for a day. Only a sandbox ever unpacks one. */
export class Uploads {
  constructor(private readonly parts: BuildParts) {}

  /** Lets whoever has it upload under that name, for an hour and while the key lasts. */
  permit(key: ApiKey, name: string): string {
    const expires = Math.round(this.parts.clock.now() + PERMIT_LIFE)
    return `${this.parts.signer.token('upload', `${name} ${expires}`, key.id)}-${expires}`
  }

  async tenantOf(permit: string, name: string): Promise<string> {
    const { signer, control, clock } = this.parts
    const [keyId = '', , expires] = permit.split('-')
    const isGenuine = isSameSecret(permit, `${signer.token('upload', `${name} ${expires}`, keyId)}-${expires}`)
    const key = isGenuine && Number(expires) > clock.now() && (await control.apiKeys.findValid(keyId))
    if (!key) throw new BerthError('permission_denied', 'the upload URL is wrong or has expired')
    return key.tenant
  }

  async put(tenant: string, name: string, body: AsyncIterable<Buffer>, announcedBytes: number): Promise<Upload> {
    const { control, clock, newId, maxResources } = this.parts
    const [id, now] = [newId(), Math.round(clock.now())]
    await control.db.insertInto('uploads').values({ id, tenant, name, created_at: now, used_at: now }).execute()
    const row = control.db.updateTable('uploads').where('id', '=', id)
    let reserved = 0
    const reserve = async (size: number) => {
      if (size <= reserved) return
      if (size > maxResources.diskMiB * MiB)
        throw new BerthError('too_large', `the upload is over ${maxResources.diskMiB} MiB, the size of a build's disk`)
      await row.set({ size }).execute()
      await requireRoom(this.parts, tenant)
      reserved = size
    }
    try {
      await reserve(announcedBytes)
      const received = await this.#receive(id, body, reserve)
      await row.set(received).execute()
      return { id, ...received }
    } catch (error) {
      await row.set(DISCARDED).execute()
      throw error
    }
  }

  /** Those that are complete. */
  async discardAll(tenant: string): Promise<void> {
    const own = this.parts.control.db.updateTable('uploads').where('tenant', '=', tenant)
    await own.where('digest', 'is not', null).set(DISCARDED).execute()
  }

  /** The newest of that name, which is then kept for another day. */
  async find(tenant: string, name: string): Promise<Upload | undefined> {
    const { control, clock } = this.parts
    const newest = control.db
      .selectFrom('uploads')
      .select('id')
      .where('tenant', '=', tenant)
      .where('name', '=', name)
      .where('digest', 'is not', null)
      .orderBy('created_at', 'desc')
      .limit(1)
    const used = control.db.updateTable('uploads').set({ used_at: Math.round(clock.now()) })
    return (await used.where('id', 'in', newest).returning(['id', 'size', 'digest']).executeTakeFirst()) as
      | Upload
      | undefined
  }

  async *read({ id, size }: Upload): AsyncGenerator<Buffer> {
    const store = await storeOf(this.parts)
    for (let part = 0; part * PART_BYTES < size; part++) {
      yield Buffer.from(await store.getUploadPart({ upload: id, part }), 'base64')
    }
  }

  async sweep(): Promise<void> {
    const { db } = this.parts.control
    const old = db.updateTable('uploads').where('used_at', '<', Math.round(this.parts.clock.now() - limits.uploadKept))
    for (const { id } of await old.set({ digest: null }).returning('id').execute()) {
      await (await storeOf(this.parts)).dropUpload({ upload: id })
      await db.deleteFrom('uploads').where('id', '=', id).execute()
    }
  }

  /** `reserve` is asked before each part, with the size that it brings the upload to. */
  async #receive(id: string, body: AsyncIterable<Buffer>, reserve: (bytes: number) => Promise<void>) {
    const [store, hash, writes] = [await storeOf(this.parts), createHash('sha256'), [] as Promise<unknown>[]]
    let size = 0
    try {
      for await (const bytes of inParts(body)) {
        await reserve(size + bytes.length)
        if (writes.length === PARTS_AT_ONCE) await writes.shift()
        const write = store.putUploadPart({ upload: id, part: size / PART_BYTES, base64: bytes.toString('base64') })
        write.catch(() => {})
        writes.push(write)
        hash.update(bytes)
        size += bytes.length
      }
    } finally {
      await Promise.allSettled(writes)
    }
    await Promise.all(writes)
    return { size, digest: hash.digest('hex') }
  }
}
