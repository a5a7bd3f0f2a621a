import { createHash } from 'node:crypto'
import { BerthError } from '../common/errors.ts'
import { HOUR, KiB, limits, MiB } from '../common/limits.ts'
import type { ApiKey } from '../control/api-keys.ts'
import { isSameSecret } from '../control/authority.ts'
import type { BuildParts } from './parts.ts'

/** In base64, a part fits in a frame. */
const PART_BYTES = 720 * KiB
const PARTS_AT_ONCE = 4
const PERMIT_LIFE = HOUR

export interface Upload {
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
    const requireFits = (bytes: number) => {
      if (bytes > maxResources.diskMiB * MiB)
        throw new BerthError('too_large', `the upload is over ${maxResources.diskMiB} MiB, the size of a build's disk`)
    }
    requireFits(announcedBytes)
    const [id, now, store, hash] = [newId(), Math.round(clock.now()), await this.#store(), createHash('sha256')]
    await control.db.insertInto('uploads').values({ id, tenant, name, created_at: now, used_at: now }).execute()
    const writes: Promise<unknown>[] = []
    let size = 0
    for await (const bytes of inParts(body)) {
      requireFits(size + bytes.length)
      if (writes.length === PARTS_AT_ONCE) await writes.shift()
      const write = store.putUploadPart({ upload: id, part: size / PART_BYTES, base64: bytes.toString('base64') })
      write.catch(() => {})
      writes.push(write)
      hash.update(bytes)
      size += bytes.length
    }
    await Promise.all(writes)
    const digest = hash.digest('hex')
    await control.db.updateTable('uploads').set({ size, digest }).where('id', '=', id).execute()
    return { id, size, digest }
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
    const store = await this.#store()
    for (let part = 0; part * PART_BYTES < size; part++) {
      yield Buffer.from(await store.getUploadPart({ upload: id, part }), 'base64')
    }
  }

  async sweep(): Promise<void> {
    const { db } = this.parts.control
    const old = db.updateTable('uploads').where('used_at', '<', Math.round(this.parts.clock.now() - limits.uploadKept))
    for (const { id } of await old.set({ digest: null }).returning('id').execute()) {
      await (await this.#store()).dropUpload({ upload: id })
      await db.deleteFrom('uploads').where('id', '=', id).execute()
    }
  }

  async #store() {
    const { fleet } = this.parts.control
    const worker = await fleet.anyLive()
    if (!worker) throw new BerthError('unavailable', 'no worker is reachable')
    return fleet.call(worker)
  }
}
