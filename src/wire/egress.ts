/** Every sandbox has the same addresses, each in a network of its own, so a snapshot fits anywhere. */
export const GUEST_ADDRESS = '169.254.0.21'
export const GATEWAY_ADDRESS = '169.254.0.22'
export const GUEST_MAC = '02:00:00:00:00:21'
/** The gateway's end of the guest's link. */
export const GATEWAY_LINK = 'gateway'

/** Where the kernel sends all of a guest's connections and name look-ups, inside the gateway's namespace. */
export const GATEWAY_TCP_PORT = 15_001
export const GATEWAY_DNS_PORT = 15_053

/** The gateway has no network but its guest's. It asks its worker for each connection on this socket. */
export const UPLINK_SOCKET = 'uplink.sock'

/** One line of JSON each way, and then the connection as a `MarkedStream`. */
export type UplinkRequest = { address: string; port: number }
export type UplinkAnswer = { refused?: string; failed?: string }

/** Entries are addresses, ranges, names or `*.name`. What is allowed wins; what is in neither list is allowed. */
export interface EgressPolicy {
  allow: string[]
  deny: string[]
  /** The names whose HTTPS requests get credentials. */
  inject: string[]
}

const HOST_NAME = /^(?=.{1,253}$)([a-z0-9_]([a-z0-9_-]{0,61}[a-z0-9_])?\.)*[a-z_]([a-z0-9_-]{0,61}[a-z0-9])?$/

/** In lower case and without a final dot. Undefined for anything else, such as an address. */
export function toHostName(text: string): string | undefined {
  const name = text.toLowerCase().replace(/\.$/, '')
  return HOST_NAME.test(name) ? name : undefined
}

/** The exact pattern if there is one, or else the longest wildcard. A wildcard covers any depth, but not the apex. */
export function bestMatch(patterns: string[], name: string): string | undefined {
  if (patterns.includes(name)) return name
  const wildcards = patterns.filter((pattern) => pattern.startsWith('*.') && name.endsWith(pattern.slice(1)))
  return wildcards.sort((a, b) => b.length - a.length)[0]
}
