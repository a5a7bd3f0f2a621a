import type { z } from 'zod'
import { BerthError } from '../common/errors.ts'
import { parse } from '../common/parse.ts'
import type { Dispatch } from './rpc.ts'

/** The schemas of a set of calls between two of Berth's processes. */
type Contract = Record<string, { request: z.ZodType; reply: z.ZodType }>

export type Service<C extends Contract> = {
  [Method in keyof C]: (request: z.infer<C[Method]['request']>) => Promise<z.infer<C[Method]['reply']>>
}

export const serve =
  <C extends Contract>(contract: C, service: Service<C>): Dispatch =>
  (method, request) => {
    const schemas = Object.hasOwn(contract, method) ? contract[method] : undefined
    if (!schemas) throw new BerthError('unimplemented', `there is no call named ${method.slice(0, 100)}`)
    return service[method as keyof C](parse(schemas.request, request, `${method} call`, 'protocol') as never)
  }

export function client<C extends Contract>(contract: C, call: Dispatch): Service<C> {
  const methods = Object.entries(contract).map(([method, { reply }]) => [
    method,
    async (request: unknown) => parse(reply, await call(method, request), `${method} reply`, 'protocol'),
  ])
  return Object.fromEntries(methods)
}
