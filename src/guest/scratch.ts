import { limits } from '../common/limits.ts'

/** Where every read lands first. Whoever keeps the bytes copies them before the next await. */
export const scratch = Buffer.allocUnsafeSlow(limits.recordPayload)
