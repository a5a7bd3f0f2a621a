import { z } from 'zod'
import { parse } from '../common/parse.ts'
import { denyReasons, type Refusal, refreshReasons } from '../identity/verdict.ts'
import { type Frame, jsonOf } from './frame.ts'

const KnownRefusal = z.discriminatedUnion('verdict', [
  z.object({ verdict: z.literal('RefreshRoute'), reason: z.enum(refreshReasons) }),
  z.object({ verdict: z.literal('Deny'), reason: z.enum(denyReasons) }),
])

/** The verdict in a `refuse` frame. One that is not recognized is a breach of the protocol. */
export const refusalIn = (frame: Frame): Refusal => parse(KnownRefusal, jsonOf(frame), 'verdict', 'protocol')
