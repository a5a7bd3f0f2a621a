import type { BerthClient } from '../client/client.ts'
import { BerthError } from '../common/errors.ts'
import { mistake } from './failure.ts'

const ID_LENGTH = 24
const NAMED_AT_MOST = 3

/** Whole IDs for those that a user typed, which may be unique prefixes. */
export async function sandboxIds(client: BerthClient, typed: string[]): Promise<string[]> {
  // An unset shell variable would otherwise name the only sandbox.
  if (typed.includes('')) throw mistake("a sandbox's ID cannot be empty\n`berth ls` lists them")
  const isWhole = (text: string) => text.length >= ID_LENGTH
  const all = typed.every(isWhole) ? [] : await Array.fromAsync(client.sandboxes(), ({ id }) => id)
  const whole = (text: string) => {
    const [id, ...others] = isWhole(text) ? [text] : all.filter((id) => id.startsWith(text))
    if (!id) throw new BerthError('not_found', `sandbox ${text} was not found`)
    if (others.length === 0) return id
    const some = [id, ...others].slice(0, NAMED_AT_MOST).join(', ')
    throw mistake(`${text} begins the IDs of ${others.length + 1} sandboxes\nType more of it: ${some}`)
  }
  return [...new Set(typed.map(whole))]
}

export const sandboxId = async (client: BerthClient, typed: string) => (await sandboxIds(client, [typed])).join()
