import { AddressRanges } from '../../common/address-ranges.ts'
import { bestMatch, type EgressPolicy, toHostName } from '../../wire/egress.ts'

/** Where a connection really goes. */
export interface Destination {
  address: string
  /** Those that the gateway itself has found to have this address. */
  names: string[]
  /** Denied names that have it, or might. They only ever count against it. */
  suspects?: string[]
  /** The guest's own word for it: an SNI or a Host. */
  claimed?: string
}

const namesIn = (entries: string[]) => entries.filter((entry) => toHostName(entry.replace(/^\*\./, '')))

/** A sandbox's allow and deny lists. The ranges that are closed to every sandbox are the worker's to refuse. */
export class Policy {
  readonly #allowed: { ranges: AddressRanges; names: string[] }
  readonly #denied: { ranges: AddressRanges; names: string[] }

  constructor(private readonly lists: EgressPolicy) {
    this.#allowed = { ranges: new AddressRanges(lists.allow), names: namesIn(lists.allow) }
    this.#denied = { ranges: new AddressRanges(lists.deny), names: namesIn(lists.deny) }
  }

  /** A claim picks among the address's real names, or counts against it. It never adds a name that allows. */
  permits({ address, names, suspects = [], claimed }: Destination): boolean {
    if (this.#allowed.ranges.has(address)) return true
    if (names.some((name) => name === (claimed ?? name) && this.#allowsName(name))) return true
    if (this.#denied.ranges.has(address)) return false
    return ![...names, ...suspects, claimed].some((name) => name && this.#deniesName(name))
  }

  /** A look-up carries its name out, so where all is denied, only allowed names are looked up. */
  permitsLookup(name: string): boolean {
    if (this.#allowsName(name)) return true
    if (this.#deniesName(name)) return false
    return !this.#denied.ranges.coversEverything || this.#allowed.ranges.coversEverything
  }

  injects(name: string): boolean {
    return Boolean(bestMatch(this.lists.inject, name))
  }

  /** Whether the name that a connection to this address claims can change what becomes of it. */
  needsClaim(address: string): boolean {
    if (this.lists.inject.length > 0) return true
    if (this.#allowed.ranges.has(address)) return false
    return (this.#denied.ranges.has(address) ? this.#allowed : this.#denied).names.length > 0
  }

  /** Whether a connection gains by this name, which must then be shown to be true. */
  favours(name: string): boolean {
    return this.#allowsName(name) || (this.injects(name) && this.permitsLookup(name))
  }

  /** The denied names to look up before judging this address, in case it is one of theirs. */
  suspectsFor(address: string): string[] {
    if (this.#allowed.ranges.has(address) || this.#denied.ranges.has(address)) return []
    return this.#denied.names.filter((name) => !name.startsWith('*.') && this.#deniesName(name))
  }

  #allowsName(name: string): boolean {
    return Boolean(bestMatch(this.#allowed.names, name))
  }

  #deniesName(name: string): boolean {
    return Boolean(bestMatch(this.#denied.names, name)) && !this.#allowsName(name)
  }
}
