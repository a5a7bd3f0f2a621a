import { z } from 'zod'
import { parseRange } from '../../common/address-ranges.ts'
import { BerthError } from '../../common/errors.ts'
import { KiB, limits } from '../../common/limits.ts'
import type { EgressSettings } from '../../control/networks.ts'
import type { PortSettings } from '../../control/store/sandboxes.ts'
import { toHostName } from '../../wire/egress.ts'
import { ENVD_PORT } from '../../wire/guest-layout.ts'
import { optional } from './fields.ts'

// E2B's network options, to and from Berth's settings.

const ALL_TRAFFIC = '0.0.0.0/0'

function toPattern(text: string): string | undefined {
  const name = toHostName(text.replace(/^\*\./, ''))
  return name && (text.startsWith('*.') ? `*.${name}` : name)
}

const Destination = z
  .string()
  .refine((text) => parseRange(text) || toPattern(text), 'is not an address, a range, a domain or *.domain')
  .transform((text) => toPattern(text) ?? text)
const destinations = optional(z.array(Destination).max(limits.egressEntries))

export const HeaderValue = z
  .string()
  .max(16 * KiB)
  .regex(/^[\t\x20-\x7e]*$/, 'must be printable ASCII, as it goes in a header')
const HeaderName = z
  .string()
  .regex(/^[\w!#$%&'*+.^`|~-]+$/, 'is not a header name')
  .refine(
    (name) => !/^(host|content-length|transfer-encoding|connection|upgrade)$/i.test(name),
    'cannot be set by a rule',
  )
const Rule = z.strictObject({
  transform: optional(z.strictObject({ headers: optional(z.record(HeaderName, HeaderValue)) })),
})
const Rules = z
  .record(z.string().refine(toPattern, 'is not a domain or *.domain'), z.array(Rule))
  .refine((rules) => Object.keys(rules).length <= limits.egressEntries, 'has too many hosts')

const ProxyTls = z.strictObject({
  enabled: z.boolean(),
  serverName: optional(z.string()),
  caCert: optional(z.string()),
})
const LoginField = z.string().refine((text) => Buffer.byteLength(text) <= 255, 'is over 255 bytes')
const Socks = z
  .strictObject({
    address: z.string().regex(/^[\w.-]+:[1-9]\d{0,4}$/, 'must be HOST:PORT'),
    username: optional(LoginField),
    password: optional(LoginField),
    tls: optional(ProxyTls),
  })
  .transform(({ address, tls, ...login }) => {
    const [host = '', port] = address.split(':')
    return {
      host,
      port: Number(port),
      ...login,
      tls: tls?.enabled ? { serverName: tls.serverName, caCert: tls.caCert } : undefined,
    }
  })
  .refine(({ port }) => port <= 0xffff, 'has no valid port')

const egressFields = {
  allowOut: destinations,
  denyOut: destinations,
  rules: optional(Rules),
  egressProxy: optional(Socks),
  dnsServers: optional(z.array(z.string()).max(0, 'is not supported: the gateway answers every look-up itself')),
}

export const NetworkUpdate = z.strictObject({ ...egressFields, allow_internet_access: optional(z.boolean()) })

export const NetworkConfig = z.strictObject({
  ...egressFields,
  allowPublicTraffic: optional(z.boolean()),
  maskRequestHost: optional(z.string().regex(/^[\w.:[\]${}-]{1,300}$/, 'is not a host')),
  httpsPorts: optional(
    z
      .array(
        z
          .int()
          .min(1)
          .max(0xffff)
          .refine((port) => port !== ENVD_PORT),
      )
      .max(limits.egressEntries),
  ),
})

export function egressSettings(options: Partial<z.infer<typeof NetworkUpdate>>): EgressSettings {
  const { allowOut = [], denyOut = [], rules = {}, egressProxy } = options
  if (allowOut.length > 0 && denyOut.length === 0 && options.allow_internet_access !== false) {
    throw new BerthError('invalid_argument', `allowOut restricts nothing by itself; add denyOut: ['${ALL_TRAFFIC}']`)
  }
  const headersOf = (list: z.infer<typeof Rule>[]) =>
    Object.assign({}, ...list.map(({ transform }) => transform?.headers))
  const injecting = Object.entries(rules).filter(([, list]) => Object.keys(headersOf(list)).length > 0)
  return {
    allow: allowOut,
    deny: [...new Set([...denyOut, ...(options.allow_internet_access === false ? [ALL_TRAFFIC] : [])])],
    rules: Object.fromEntries(injecting.map(([host, list]) => [toPattern(host), headersOf(list)])),
    proxy: egressProxy,
  }
}

export const portSettings = (options: Partial<z.infer<typeof NetworkConfig>>): PortSettings => ({
  isPrivate: options.allowPublicTraffic === false,
  https: options.httpsPorts ?? [],
  maskHost: options.maskRequestHost,
})

export function networkView({ allow, deny, rules, proxy }: EgressSettings, ports: Partial<PortSettings>) {
  const ruleViews = Object.entries(rules).map(([host, headers]) => [host, [{ transform: { headers } }]])
  return {
    allowInternetAccess: !deny.includes(ALL_TRAFFIC),
    network: {
      allowOut: allow.length > 0 ? allow : undefined,
      denyOut: deny.length > 0 ? deny : undefined,
      rules: ruleViews.length > 0 ? Object.fromEntries(ruleViews) : undefined,
      egressProxy: proxy && {
        address: `${proxy.host}:${proxy.port}`,
        username: proxy.username,
        tls: proxy.tls && { enabled: true, serverName: proxy.tls.serverName },
      },
      allowPublicTraffic: !ports.isPrivate,
      maskRequestHost: ports.maskHost,
      httpsPorts: ports.https?.length ? ports.https : undefined,
    },
  }
}
