/** What a capability lets its bearer do. `write` includes `read`. */
export interface Scope {
  purpose: Purpose
  access: Access
  /** For the purpose `port`: which one, and how it is spoken to. */
  port?: number
  protocol?: Protocol
}

export const purposes = ['files', 'processes', 'port'] as const
export const accesses = ['read', 'write'] as const
export const protocols = ['http', 'tcp'] as const
type Purpose = (typeof purposes)[number]
export type Access = (typeof accesses)[number]
export type Protocol = (typeof protocols)[number]
