// Moves a sandbox to another worker in the middle of a command. With Berth's variables set:
//   bin/bun examples/move.mjs
import { Sandbox } from 'e2b'

const sandbox = await Sandbox.create()

// Moving is one of Berth's own calls, so E2B's client has no method for it.
async function berth(method, call) {
  const url = `${process.env.E2B_API_URL}/berth/v1/sandboxes/${sandbox.sandboxId}/${call}`
  const response = await fetch(url, { method, headers: { 'X-API-Key': process.env.E2B_API_KEY } })
  if (!response.ok) throw new Error(await response.text())
  return response.json()
}

const adder = await sandbox.commands.run('read a; read b; echo $((a + b))', { background: true, stdin: true })
await adder.sendStdin('40\n')

const from = await berth('GET', 'execution')
const to = await berth('POST', 'move')
console.log(`moved from ${from.worker} to ${to.worker}, where it is generation ${to.generation}`)

await adder.sendStdin('2\n')
console.log('the same process answers', (await adder.wait()).stdout.trim())
await sandbox.kill()
