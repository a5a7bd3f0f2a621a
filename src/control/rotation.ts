import { BerthError } from '../common/errors.ts'
import { CAPABILITY_LIFETIME, CLOCK_SKEW } from '../identity/capability.ts'
import type { Secrets, SigningKey } from './signer.ts'

// Rotating the signing key, as pure transitions: publish, wait for every receiver, sign, wait out the old key, retire.

/** The oldest version that any live holder has. */
interface Holders {
  /** Workers, with their gateways. */
  receivers: number
  replicas: number
}

export const stageOf = ({ next, keys }: Secrets): 'publishing' | 'retiring' | 'settled' =>
  next ? 'publishing' : keys.length > 1 ? 'retiring' : 'settled'

export function begun(secrets: Secrets, next: SigningKey): Secrets {
  if (stageOf(secrets) !== 'settled') throw new BerthError('wrong_state', 'a rotation is already under way')
  return { ...secrets, version: secrets.version + 1, next }
}

/** Undefined while there is nothing to do but wait. */
export function advanced(secrets: Secrets, oldest: Holders, now: number): Secrets | undefined {
  const { version, keys, next, retireAt } = secrets
  // A replica that is behind would hand a worker that joins a bundle without the next key.
  if (stageOf(secrets) === 'settled' || oldest.replicas < version) return undefined
  if (next) {
    return oldest.receivers < version
      ? undefined
      : { ...secrets, version: version + 1, keys: [...keys, next], next: undefined }
  }
  if (retireAt === undefined) return { ...secrets, retireAt: now + CAPABILITY_LIFETIME + CLOCK_SKEW }
  return now < retireAt ? undefined : { ...secrets, version: version + 1, keys: keys.slice(-1), retireAt: undefined }
}
