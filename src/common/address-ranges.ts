import ipaddr from 'ipaddr.js'

type Range = [ipaddr.IPv4 | ipaddr.IPv6, number]

/** Only the plain spellings: `010.1` and the like mean different things to different programs. */
export function parseRange(text: string): Range | undefined {
  const [address = '', bits] = text.split('/')
  const isSix = address.includes(':')
  if (isSix && (!ipaddr.IPv6.isValid(address) || address.includes('%'))) return undefined
  const dotted = address.slice(address.lastIndexOf(':') + 1)
  if ((!isSix || dotted.includes('.')) && !ipaddr.IPv4.isValidFourPartDecimal(dotted)) return undefined
  const range = bits === undefined ? `${address}/${isSix ? 128 : 32}` : text
  if (!ipaddr.isValidCIDR(range)) return undefined
  const [first, length] = ipaddr.parseCIDR(range)
  const isMapped = first instanceof ipaddr.IPv6 && first.isIPv4MappedAddress() && length >= 96
  return isMapped ? [first.toIPv4Address(), length - 96] : [first, length]
}

/** The addresses and ranges among a list of entries. An IPv4 address written as IPv6 counts as what it is. */
export class AddressRanges {
  readonly #ranges: Range[]

  constructor(entries: string[]) {
    this.#ranges = entries.map(parseRange).filter((range) => range !== undefined)
  }

  /** All of IPv4, in one range or in several. */
  get coversEverything(): boolean {
    const spans = this.#ranges
      .filter(([address]) => address.kind() === 'ipv4')
      .map(([address, bits]) => {
        const [number, size] = [Buffer.from(address.toByteArray()).readUInt32BE(), 2 ** (32 - bits)]
        return { from: number - (number % size), size }
      })
      .sort((a, b) => a.from - b.from)
    return spans.reduce((end, { from, size }) => (from <= end ? Math.max(end, from + size) : end), 0) === 2 ** 32
  }

  has(text: string): boolean {
    const address = ipaddr.process(text)
    return this.#ranges.some((range) => range[0].kind() === address.kind() && address.match(range))
  }
}

/** Azure's host agent, which unlike other clouds' metadata services has a public address. */
const AZURE_HOST = '168.63.129.16'

/** Neither private, link-local, loopback, multicast nor reserved, and no tunnel to one that may be. */
export function isPublicAddress(text: string): boolean {
  const address = ipaddr.process(text)
  if (address.toString() === AZURE_HOST) return false
  return address.range() === 'unicast' && (address.kind() === 'ipv4' || address.match(ipaddr.parseCIDR('2000::/3')))
}
