import { afterAll, beforeAll, expect, test } from 'bun:test'
import fc from 'fast-check'
import { inParallel } from '../../src/common/in-parallel.ts'
import { Server } from '../support/server.ts'

type State = 'running' | 'paused' | 'gone'
type Action = keyof typeof model
interface Call {
  action: Action
  status: number
  began: number
  ended: number
}

/** For each call and state: the status, and the state after. */
const model = {
  pause: { running: [204, 'paused'], paused: [409, 'paused'], gone: [404, 'gone'] },
  connect: { running: [200, 'running'], paused: [201, 'running'], gone: [404, 'gone'] },
  move: { running: [200, 'running'], paused: [412, 'paused'], gone: [404, 'gone'] },
  kill: { running: [204, 'gone'], paused: [204, 'gone'], gone: [404, 'gone'] },
} as const

/** Whether some order of the calls gives their answers, with each after all that ended before it began. */
function fitsSerialOrder(calls: Call[], state: State, last: State): boolean {
  if (calls.length === 0) return state === last
  return calls.some((call) => {
    const [status, next] = model[call.action][state]
    const others = calls.filter((other) => other !== call)
    return (
      status === call.status && others.every(({ ended }) => ended > call.began) && fitsSerialOrder(others, next, last)
    )
  })
}

let server: Server
beforeAll(async () => {
  server = await Server.start()
})
afterAll(() => server.close())

async function fire(id: string, action: Action): Promise<Call> {
  const began = performance.now()
  const path = `${action === 'move' ? '/berth/v1' : ''}/sandboxes/${id}`
  const { status } = await (action === 'kill'
    ? server.api('DELETE', path)
    : server.api('POST', `${path}/${action}`, {}))
  return { action, status, began, ended: performance.now() }
}

test('two pauses that both succeed fit no serial order', () => {
  const pause: Call = { action: 'pause', status: 204, began: 0, ended: 1 }
  expect(fitsSerialOrder([pause, { ...pause }], 'running', 'paused')).toBe(false)
})

test('overlapping pauses, connects, moves and kills of 20 sandboxes fit a serial order, and none sticks', async () => {
  const action = fc.constantFrom<Action>('pause', 'pause', 'connect', 'connect', 'move', 'kill')
  const plan = fc.array(fc.tuple(action, fc.nat(600)), { minLength: 5, maxLength: 5 })
  await inParallel(fc.sample(plan, { seed: 3, numRuns: 20, unbiased: true }), 4, async (planned) => {
    const sandbox = await server.create()
    await sandbox.files.write('kept', 'yes')
    const calls = await Promise.all(
      planned.map(([action, delay]) => Bun.sleep(delay).then(() => fire(sandbox.sandboxId, action))),
    )
    const last: State = (await server.api('GET', `/sandboxes/${sandbox.sandboxId}`)).body.state ?? 'gone'
    expect(fitsSerialOrder(calls, 'running', last), JSON.stringify({ calls, last })).toBe(true)
    if (last === 'gone') return
    await sandbox.connect()
    expect(await sandbox.files.read('kept')).toBe('yes')
    await sandbox.kill()
  })
}, 300_000)
