/** What a capability lets its bearer do. `write` includes `read`. */
export interface Scope {
  purpose: Purpose
  access: Access
}

export const purposes = ['files', 'processes'] as const
export const accesses = ['read', 'write'] as const
export type Purpose = (typeof purposes)[number]
export type Access = (typeof accesses)[number]
