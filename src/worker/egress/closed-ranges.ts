import { AddressRanges, isPublicAddress } from '../../common/address-ranges.ts'

/**
 * What no sandbox may reach, whatever its own policy: all that is not public, and the addresses of Berth's own
 * machines. The operator can open a range, but one of those addresses only by naming it alone.
 */
export class ClosedRanges {
  readonly #opened: AddressRanges
  readonly #openedByName: AddressRanges
  #cluster = new AddressRanges([])

  constructor(
    opened: string[],
    readonly ownAddresses: () => string[],
  ) {
    this.#opened = new AddressRanges(opened)
    this.#openedByName = new AddressRanges(opened.filter((entry) => !entry.includes('/')))
  }

  setCluster(addresses: string[]): void {
    this.#cluster = new AddressRanges(addresses)
  }

  /** Why the address is closed, if it is. */
  refusal(address: string): string | undefined {
    if (this.#openedByName.has(address)) return undefined
    if (this.#cluster.has(address) || new AddressRanges([...THIS_MACHINE, ...this.ownAddresses()]).has(address))
      return "it is one of Berth's own machines"
    return isPublicAddress(address) || this.#opened.has(address) ? undefined : 'it is not a public address'
  }
}

const THIS_MACHINE = ['127.0.0.0/8', '0.0.0.0/8', '::1', '::']
