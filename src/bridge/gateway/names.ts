import { type Answer, decode, encode, RECURSION_AVAILABLE, RECURSION_DESIRED } from 'dns-packet'
import { SECOND } from '../../common/limits.ts'
import { toHostName } from '../../wire/egress.ts'

const [NO_ERROR, SERVER_FAILURE, NO_SUCH_NAME, NOT_IMPLEMENTED] = [0, 2, 3, 4]
const TTL_SECONDS = 30
const REMEMBERED = 4096
/** So that an answer always fits in one datagram. */
const MAX_ANSWERS = 8

/** The names that this gateway has looked up itself. Only these tie a name to an address. */
export class Names {
  readonly #lookups = new Map<string, { addresses: Promise<string[]>; expires: number }>()
  /** In order of look-up. */
  readonly #pairs = new Map<string, { name: string; address: string }>()

  constructor(private readonly resolve: (name: string) => Promise<string[]>) {}

  addressesOf(name: string): Promise<string[]> {
    const known = this.#lookups.get(name)
    if (known && known.expires > performance.now()) return known.addresses
    const addresses = this.resolve(name).then(
      (found) => {
        for (const address of found) remember(this.#pairs, `${name} ${address}`, { name, address })
        return found
      },
      (error) => {
        this.#lookups.delete(name)
        throw error
      },
    )
    remember(this.#lookups, name, { addresses, expires: performance.now() + (TTL_SECONDS * SECOND) / 6 })
    return addresses
  }

  hasHad(name: string, address: string): boolean {
    return this.#pairs.has(`${name} ${address}`)
  }

  namesOf(address: string): string[] {
    return [...this.#pairs.values().filter((pair) => pair.address === address)].map(({ name }) => name).reverse()
  }
}

function remember<T>(map: Map<string, T>, key: string, value: T): void {
  map.delete(key)
  if (map.set(key, value).size > REMEMBERED) map.delete(map.keys().next().value ?? '')
}

/**
 * Answers one DNS query, or nothing if it is malformed. No byte of it is passed on but a name that `lookUp` accepts.
 * A guest has IPv4 only, so a name never has an IPv6 address.
 */
export async function answerQuery(
  query: Buffer,
  lookUp: (name: string) => Promise<string[]>,
): Promise<Buffer | undefined> {
  try {
    const { id, type, questions: [question] = [] } = decode(query)
    if (type !== 'query' || !question) return undefined
    const reply = (code: number, answers: Answer[] = []) =>
      encode({
        id,
        type: 'response',
        flags: RECURSION_DESIRED | RECURSION_AVAILABLE | code,
        questions: [question],
        answers,
      })
    if (question.type !== 'A' && question.type !== 'AAAA') return reply(NOT_IMPLEMENTED)
    const name = toHostName(question.name)
    const addresses = name ? await lookUp(name).catch(() => undefined) : []
    if (!addresses?.length) return reply(addresses ? NO_SUCH_NAME : SERVER_FAILURE)
    const given = question.type === 'A' ? addresses.slice(0, MAX_ANSWERS) : []
    return reply(
      NO_ERROR,
      given.map((data) => ({ type: 'A', name: question.name, ttl: TTL_SECONDS, data })),
    )
  } catch {
    return undefined
  }
}
