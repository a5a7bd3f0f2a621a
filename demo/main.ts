import assert from 'node:assert/strict'
import { styleText } from 'node:util'
import type { Sandbox } from 'e2b'
import { Server } from '../test/support/server.ts'
import { type Outcome, StandInEdge } from '../test/support/stand-in-edge.ts'
import { until } from '../test/support/until.ts'

// The story of executions 7 and 8, on real sandboxes. Each claim is asserted before it is printed.

const COUNTER = `python3 -Suc 'import itertools, time
for count in itertools.count(1): print(count); time.sleep(0.05)'`

const styled = (style: Parameters<typeof styleText>[0], text: string) =>
  process.stdout.isTTY ? styleText(style, text) : text
const chapter = (title: string) => console.log(`\n${styled('bold', title)}`)
const say = (line: string) => console.log(`  ${line}`)

function verdictOf(outcome: Outcome): string {
  const words = 'reason' in outcome ? `${outcome.verdict} (${outcome.reason})` : outcome.verdict
  return styled(outcome.verdict === 'Accept' ? 'green' : outcome.verdict === 'Deny' ? 'red' : 'yellow', words)
}

async function reachExecutionSeven(server: Server): Promise<Sandbox> {
  chapter('1. One sandbox, many executions')
  const sandbox = await server.create()
  say(`The sandbox is ${sandbox.sandboxId}. Its ID never changes, but each move starts a new execution:`)
  const executions = [await server.execution(sandbox)]
  while (executions.length < 7) executions.push(await server.move(sandbox))
  assert.equal(executions.at(-1).generation, 7)
  say(executions.map(({ generation, worker }) => `${generation} on ${worker}`).join(' → '))
  return sandbox
}

async function countThroughMove(server: Server, sandbox: Sandbox): Promise<void> {
  chapter('2. A counter runs through a move')
  const counter = await sandbox.commands.run(COUNTER, { background: true, timeoutMs: 0 })
  const counts = () => counter.stdout.split('\n').slice(0, -1).map(Number)
  await until(() => counts().length >= 10)
  const [before, began] = [counts().length, performance.now()]
  say(`E2B's own client is reading from execution 7:  ${counts().join(' ')}`)
  const { generation, worker } = await server.move(sandbox)
  assert.equal(generation, 8)
  say(`The sandbox moves to ${worker}, with its memory, in ${Math.round(performance.now() - began)} ms.`)
  const moved = counts().length
  await until(() => counts().length >= moved + 10)
  assert.ok(counts().every((count, index) => count === index + 1))
  say(`The same stream goes on, now from execution 8: ${counts().slice(before).join(' ')}`)
  say('No number is missing, and none came twice.')
  await counter.kill()
}

async function tell(server: Server): Promise<void> {
  // It holds the server's keys, so it can send workers what the real edge never would.
  using edge = new StandInEdge(server)
  const sandbox = await reachExecutionSeven(server)
  await sandbox.files.write('note', 'hello')
  assert.equal(await sandbox.files.read('note'), 'hello')
  const seven = edge.capture(sandbox)
  const capability = edge.sign(seven, 'readFile')
  const readAsSeven = (worker: string) => edge.present(seven, 'readFile', { path: 'note' }, { capability, worker })
  assert.equal((await readAsSeven(seven.execution.placement.worker)).verdict, 'Accept')
  await countThroughMove(server, sandbox)
  const eight = edge.capture(sandbox)
  const [from, to] = [seven.execution.placement.worker, eight.execution.placement.worker]

  chapter('3. A stale route is refused, and repaired')
  say('A capability for execution 7 worked a moment ago. It is still unexpired, and names the right sandbox.')
  for (const [worker, where] of [
    [from, 'where 7 ran'],
    [to, 'where 8 runs'],
  ] as const) {
    const outcome = await readAsSeven(worker)
    assert.ok(outcome.verdict === 'RefreshRoute' && !outcome.forwarded)
    say(`Sent to ${worker}, ${where}: ${verdictOf(outcome)}. Nothing reached a guest.`)
  }
  const earlier = (await server.events(sandbox)).length
  assert.equal(await sandbox.files.read('note'), 'hello')
  const [refusal, repair] = (await server.events(sandbox)).slice(earlier).slice(-2)
  assert.deepEqual(
    [refusal.verdict, refusal.generation, repair.kind, repair.to.generation],
    ['RefreshRoute', 7, 'repair', 8],
  )
  say("Berth's edge had cached that route too. The client reads a file, and the timeline shows:")
  say(`  refusal  execution 7 on ${refusal.worker}: ${refusal.verdict} (${refusal.reason})`)
  say(`  repair   execution 7 on ${repair.from.worker} → execution 8 on ${repair.to.worker}`)
  say('The client saw only its answer: "hello".')

  chapter('4. A request that reaches another sandbox is denied')
  const neighbour = await server.create()
  if ((await server.execution(neighbour)).worker !== to) await server.move(neighbour, to)
  const watch = { path: '/tmp', recursive: false, includeEntry: false }
  const crossed = await edge.start(edge.capture(neighbour), 'watch', watch)
  await until(() => crossed.stream.consumed > 0)
  say(`Sandbox ${neighbour.sandboxId} also runs on ${to}, and a stream is open to its bridge.`)
  crossed.renew(edge.sign(eight, 'watch'))
  const outcome = await crossed.outcome
  assert.ok(outcome.verdict === 'Deny' && outcome.reason === 'sandbox')
  say(`A valid capability for our execution 8 arrives on that stream: ${verdictOf(outcome)}.`)
  say('The worker cuts the stream. A Deny is final: no edge repairs it or tries again.')
}

console.log('Starting Berth with two workers. A first run also sets the machine up, which takes a minute or two.')
const server = await Server.start()
for (const signal of ['SIGINT', 'SIGTERM']) process.once(signal, () => server.close().finally(() => process.exit(1)))
await tell(server).finally(() => server.close())
console.log('\nBerth has stopped, and left nothing behind.')
