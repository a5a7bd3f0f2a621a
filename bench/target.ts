import { Sandbox } from 'e2b'

/** Any server that speaks E2B's protocol. */
export interface Target {
  apiKey: string
  apiUrl: string
  sandboxUrl: string
  domain: string
}

export const create = (target: Target) => Sandbox.create({ ...target, timeoutMs: 3_600_000 })
