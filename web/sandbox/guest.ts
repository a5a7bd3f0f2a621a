import type { BerthClient } from '../../src/client/client.ts'
import { SandboxClient } from '../../src/client/sandbox.ts'
import { BerthError } from '../../src/common/errors.ts'
import { isInTransit } from '../ui/state.tsx'

const LOOK_AGAIN = 250

/** A request to a guest can wake it, and the page can be a moment behind. So each starts by asking afresh. */
export async function requireRunning(client: BerthClient, id: string, signal?: AbortSignal): Promise<void> {
  for (;;) {
    const { state } = await client.call('GET /sandboxes/{id}', { id, signal })
    if (state === 'running') return
    if (!isInTransit(state)) throw new BerthError('wrong_state', `the sandbox is ${state}`)
    await new Promise((resolve) => setTimeout(resolve, LOOK_AGAIN))
  }
}

export async function reach(client: BerthClient, id: string, signal?: AbortSignal): Promise<SandboxClient> {
  const guest = await SandboxClient.open(client, id)
  await requireRunning(client, id, signal)
  return guest
}

/** A file's first bytes as text. The kernel's files have no size and ignore a range, so the reading stops too. */
export async function readStart(guest: SandboxClient, path: string, limit: number, signal: AbortSignal) {
  const { body } = await guest.read(path, { signal, headers: { range: `bytes=0-${limit}` } })
  const [reader, decoder] = [body?.getReader(), new TextDecoder()]
  let [text, length] = ['', 0]
  while (reader && length <= limit) {
    const { done, value } = await reader.read()
    if (done) return { text: text + decoder.decode(), isCut: false }
    text += decoder.decode(value.subarray(0, limit - length), { stream: true })
    length += value.length
  }
  await reader?.cancel()
  return { text, isCut: length > limit }
}
