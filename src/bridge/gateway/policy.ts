import { AddressRanges } from '../../common/address-ranges.ts'
import { bestMatch, type EgressPolicy, toHostName } from '../../wire/egress.ts'

const namesIn = (entries: string[]) => entries.filter((entry) => toHostName(entry.replace(/^\*\./, '')))

/** A sandbox's allow and deny lists. The ranges that are closed to every sandbox are the worker's to refuse. */
export class Policy {
  readonly #allowed: { ranges: AddressRanges; names: string[] }
  readonly #denied: { ranges: AddressRanges; names: string[] }

  constructor(private readonly lists: EgressPolicy) {
    this.#allowed = { ranges: new AddressRanges(lists.allow), names: namesIn(lists.allow) }
    this.#denied = { ranges: new AddressRanges(lists.deny), names: namesIn(lists.deny) }
  }

  /** The denied names whose addresses can be looked up. */
  get deniedHosts(): string[] {
    return this.#denied.names.filter((name) => !name.startsWith('*.'))
  }

  /** Whether the name behind a connection to this address can change what becomes of it. */
  needsName(address: string): boolean {
    if (this.lists.inject.length > 0) return true
    if (this.allowsAddress(address)) return false
    return this.#denied.names.length > 0 || (this.#allowed.names.length > 0 && this.#denied.ranges.has(address))
  }

  allowsAddress(address: string): boolean {
    return this.#allowed.ranges.has(address)
  }

  allowsName(name: string | undefined): boolean {
    return Boolean(name && bestMatch(this.#allowed.names, name))
  }

  /** `name` must be one that the address really has. */
  permits(address: string, name: string | undefined): boolean {
    if (this.allowsAddress(address) || this.allowsName(name)) return true
    return !this.#denied.ranges.has(address) && !(name && bestMatch(this.#denied.names, name))
  }

  /** A look-up carries its name out, so where all is denied, only allowed names are looked up. */
  permitsLookup(name: string): boolean {
    if (this.allowsName(name)) return true
    if (bestMatch(this.#denied.names, name)) return false
    return !this.#denied.ranges.coversEverything || this.#allowed.ranges.coversEverything
  }

  injects(name: string): boolean {
    return Boolean(bestMatch(this.lists.inject, name))
  }
}
