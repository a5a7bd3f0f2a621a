import ipaddr from 'ipaddr.js'

type Range = ReturnType<typeof ipaddr.parseCIDR>

/** Only the plain spellings: `010.1` and the like mean different things to different programs. */
export function parseRange(text: string): Range | undefined {
  const [address = '', bits] = text.split('/')
  if (!ipaddr.IPv4.isValidFourPartDecimal(address) && !(ipaddr.IPv6.isValid(address) && !address.includes('%')))
    return undefined
  const range = bits === undefined ? `${address}/${address.includes(':') ? 128 : 32}` : text
  return ipaddr.isValidCIDR(range) ? ipaddr.parseCIDR(range) : undefined
}

/** The addresses and ranges among a list of entries. An IPv4 address written as IPv6 counts as what it is. */
export class AddressRanges {
  readonly #ranges: Range[]

  constructor(entries: string[]) {
    this.#ranges = entries.map(parseRange).filter((range) => range !== undefined)
  }

  get coversEverything(): boolean {
    return this.#ranges.some(([address, bits]) => bits === 0 && address.kind() === 'ipv4')
  }

  has(text: string): boolean {
    const address = ipaddr.process(text)
    return this.#ranges.some((range) => range[0].kind() === address.kind() && address.match(range))
  }
}

/** Neither private, link-local, loopback, multicast nor reserved, and no tunnel to one that may be. */
export function isPublicAddress(text: string): boolean {
  const address = ipaddr.process(text)
  return address.range() === 'unicast' && (address.kind() === 'ipv4' || address.match(ipaddr.parseCIDR('2000::/3')))
}
