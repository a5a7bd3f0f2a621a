import { createHash } from 'node:crypto'
import { setImmediate } from 'node:timers/promises'
import { BerthError } from '../../../common/errors.ts'
import { KeyedQueue } from '../../../common/keyed-queue.ts'
import { limits, MINUTE, SECOND } from '../../../common/limits.ts'
import { type Authority, type Caller, isSameSecret } from '../../../control/authority.ts'
import type { Access } from '../../../identity/scope.ts'

const HASHES_PER_TURN = 250
/** Tokens of ended sandboxes drop out of the search this often. */
const REBUILD_EVERY = 10 * MINUTE

/**
 * Finds whose token signed a URL. E2B's signatures name no sandbox, so tokens are tried in turn, the most recently
 * used first. A wrong signature costs one bounded search, and searches run one at a time, in short slices.
 */
export class SignedUrls {
  /** By token, oldest first. */
  #candidates = new Map<string, Caller>()
  #newest = 0
  #builtAt = 0
  #waiting = 0
  readonly #searches = new KeyedQueue<'search'>()

  constructor(private readonly authority: Pick<Authority, 'tokensSince'>) {}

  async callerOf(query: URLSearchParams, access: Access): Promise<Caller> {
    const expiry = query.get('signature_expiration')
    if (expiry !== null && !/^-?\d{1,15}$/.test(expiry))
      throw new BerthError('invalid_argument', 'signature_expiration is not a time')
    // E2B's clients compare this message exactly.
    if (expiry !== null && Number(expiry) * SECOND < Date.now())
      throw new BerthError('unauthenticated', 'signature is already expired')
    const user = query.get('username') ?? ''
    // The signed text joins its fields with colons, so one in a user's name would make it ambiguous.
    if (user.includes(':')) throw new BerthError('invalid_argument', 'a user name cannot hold a colon')
    if (this.#waiting >= limits.signedUrlSearches) throw new BerthError('limit_reached', 'too many signed URLs at once')

    const start = createHash('sha256').update(`${query.get('path') ?? ''}:${access}:${user}:`)
    const signature = (query.get('signature') ?? '').replaceAll(' ', '+')
    const signs = ({ token }: Caller) => {
      const digest = start
        .copy()
        .update(expiry === null ? token : `${token}:${expiry}`)
        .digest('base64')
      return isSameSecret(signature, `v1_${digest.replace(/=+$/, '')}`)
    }
    this.#waiting++
    const caller = await this.#searches.run('search', () => this.#search(signs)).finally(() => this.#waiting--)
    if (!caller) throw new BerthError('unauthenticated', 'invalid signature')
    return caller
  }

  async #search(signs: (caller: Caller) => boolean): Promise<Caller | undefined> {
    await this.#refresh()
    for (const [index, caller] of [...this.#candidates.values()].reverse().entries()) {
      if (signs(caller)) {
        this.#remember(caller)
        return caller
      }
      if (index % HASHES_PER_TURN === HASHES_PER_TURN - 1) await setImmediate()
    }
    return undefined
  }

  async #refresh(): Promise<void> {
    const isFull = this.#candidates.size >= limits.signedUrlCandidates
    if (Date.now() - this.#builtAt > (isFull ? 10 * SECOND : REBUILD_EVERY)) {
      ;[this.#candidates, this.#newest, this.#builtAt] = [new Map(), 0, Date.now()]
    }
    const issued = await this.authority.tokensSince(this.#newest, limits.signedUrlCandidates)
    for (const { sandbox, token, issuedAt } of issued.reverse()) {
      if (!this.#candidates.has(token)) this.#remember({ sandbox, token })
      this.#newest = issuedAt
    }
  }

  #remember(caller: Caller): void {
    this.#candidates.delete(caller.token)
    this.#candidates.set(caller.token, caller)
    if (this.#candidates.size > limits.signedUrlCandidates)
      this.#candidates.delete(this.#candidates.keys().next().value ?? '')
  }
}
