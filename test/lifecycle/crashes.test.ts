import { afterAll, beforeAll, describe, expect, test } from 'bun:test'
import { randomUUID } from 'node:crypto'
import { readdirSync } from 'node:fs'
import { basename, dirname } from 'node:path'
import { Sandbox } from 'e2b'
import { withStreamsInFlight } from '../support/in-flight.ts'
import { commandLineOf, pathsIn, recordOf, soleGuest, workersOf } from '../support/machine-state.ts'
import { Server } from '../support/server.ts'
import { until } from '../support/until.ts'
import { Witness } from '../support/witness.ts'

const victims = ['control', 'worker', 'bridge'] as const
type Victim = (typeof victims)[number]

let server: Server
let witness: Witness
beforeAll(async () => {
  server = await Server.start()
  witness = await Witness.start(await server.create({ timeoutMs: 3_600_000 }))
})
afterAll(() => server.close())

const folders = () => pathsIn(server, 'workers/*/executions/*')
const workerOf = (folder: string) => basename(dirname(dirname(folder)))
const recordFor = (folder: string) => recordOf(server, workerOf(folder), basename(folder).split('.')[0] as string)
const holds = (folder: string, pattern: string) =>
  pathsIn(server, `workers/*/executions/${basename(folder)}/${pattern}`)

/** A step is told the folder of the generation that it concerns, and says whether that has come so far. */
type Step = (folder: string) => unknown

const saving: Record<string, Step> = {
  'has fenced': (folder) => recordFor(folder)?.resident?.fencedThrough !== 0,
  'is checkpointing': (folder) => holds(folder, 'save-*/*').length > 0,
  'has stored the snapshot': (folder) =>
    holds(folder, 'save-*').some((path) => pathsIn(server, `snapshots/${basename(path).slice(5)}/manifest.json`)[0]),
}
const starting: Record<string, Step> = {
  'is launching': () => true,
  'has started the runtime': (folder) => holds(folder, 'runtime.pid').length > 0,
  'is activating': (folder) => recordFor(folder)?.resident?.identity,
}

const bridgeOf = (folder: string) => readdirSync('/proc').find((pid) => commandLineOf(pid).includes(`${folder}/bridge`))

/** Sends SIGKILL, and returns once whatever restarts has. */
async function kill(victim: Victim, folder: string): Promise<void> {
  const name = victim === 'worker' ? workerOf(folder) : 'control'
  const from = server.output.length
  if (victim === 'bridge') {
    const pid = bridgeOf(folder)
    if (pid) process.kill(Number(pid), 'SIGKILL')
    return
  }
  process.kill(server.pidOf(name), 'SIGKILL')
  await until(() => server.output.includes(`${name} ended unexpectedly`, from))
  await server.healthy()
}

/** Makes a call, and kills the victim when it reaches the step. Returns the call's answer, if there was one. */
async function interrupt<T>(call: () => Promise<T>, victim: Victim, step: Step, existing?: string) {
  const before = folders()
  let isOver = false
  const answer = call()
    .catch(() => undefined)
    .finally(() => (isOver = true))
  for (;;) {
    const wasOver = isOver
    const folder = existing ?? folders().find((folder) => !before.includes(folder))
    // A brief step can pass between two looks, and then the kill comes after it.
    if (folder && (wasOver || (step(folder) && (victim !== 'bridge' || bridgeOf(folder))))) {
      await kill(victim, folder)
      return answer
    }
    if (wasOver) throw new Error(`the call launched nothing: ${JSON.stringify(await answer)}`)
    await Bun.sleep(1)
  }
}

async function expectNothingLost(): Promise<void> {
  await witness.sandbox.connect({ timeoutMs: 3_600_000 })
  await witness.step()
  await soleGuest(server, witness.sandbox)
}

describe.each([...victims])('with the %s killed', (victim) => {
  test.each(Object.entries(starting))('when a create %s, its retry gives the one sandbox', async (_, step) => {
    const headers = { 'x-api-key': server.key, 'idempotency-key': randomUUID() }
    const create = async () => {
      const response = await fetch(`${server.url}/sandboxes`, {
        method: 'POST',
        headers,
        body: '{"templateID":"base"}',
      })
      return (await response.json()) as { sandboxID: string }
    }
    const first = await interrupt(create, victim, step)
    const second = await create()
    expect(second).toMatchObject({ sandboxID: first?.sandboxID ?? expect.any(String) })
    const sandbox = await Sandbox.connect(second.sandboxID, server.client)
    expect((await sandbox.commands.run('echo alive')).stdout).toBe('alive\n')
    await sandbox.kill()
    await until(() => folders().length === 1)
  })

  test.each(Object.entries(saving))('when a pause %s, nothing is lost', async (_, step) => {
    const { sandbox } = witness
    const pause = () => server.api('POST', `/sandboxes/${sandbox.sandboxId}/pause`, {})
    const answer = await interrupt(pause, victim, step, (await soleGuest(server, sandbox)).folder)
    if (answer?.status === 204) expect((await sandbox.getInfo()).state).toBe('paused')
    await expectNothingLost()
  })

  test.each(Object.entries({ ...saving, ...starting }))('when a move %s, nothing is lost', async (name, step) => {
    const { folder } = await soleGuest(server, witness.sandbox)
    await interrupt(() => server.move(witness.sandbox), victim, step, name in saving ? folder : undefined)
    await expectNothingLost()
  })

  test('when a delete has retired the guest, it is removed all the same', async () => {
    const sandbox = await server.create()
    const path = `/sandboxes/${sandbox.sandboxId}`
    const { folder } = await soleGuest(server, sandbox)
    await interrupt(
      () => server.api('DELETE', path),
      victim,
      (folder) => recordFor(folder)?.retiredAt,
      folder,
    )
    expect((await server.api('GET', path)).status).toBe(404)
    await until(() => folders().length === 1)
  })
})

test('a worker killed in mid-fork removes the partial checkpoint when it adopts the guest', async () => {
  const { folder } = await soleGuest(server, witness.sandbox)
  const fork = () => server.api('POST', `/sandboxes/${witness.sandbox.sandboxId}/fork`, {})
  const answer = await interrupt(fork, 'worker', saving['is checkpointing'] as Step, folder)
  for (const { sandbox } of answer?.status === 201 ? answer.body : [])
    await Sandbox.kill(sandbox.sandboxID, server.client)
  await expectNothingLost()
  expect(holds(folder, 'save-*')).toEqual([])
})

test.each(['worker', 'bridge'] as const)('a %s killed in mid-transfer costs no stream a byte', async (victim) => {
  const { sandbox } = witness
  const before = await server.execution(sandbox)
  await withStreamsInFlight(sandbox, async () => {
    await kill(victim, (await soleGuest(server, sandbox)).folder)
    await witness.step()
  })
  // A restarted worker adopts the process that it finds. A new bridge needs a new process.
  const change = victim === 'worker' ? { activation: before.activation + 1 } : { generation: before.generation + 1 }
  expect(await server.execution(sandbox)).toMatchObject({ worker: before.worker, ...change })
  await sandbox.commands.run('rm uploaded downloaded')
})

test('control killed in mid-transfer fails the upload, keeps the old file, and lets a command run on', async () => {
  const { sandbox } = witness
  await sandbox.files.write('precious', 'old')
  const options = { background: true, stdin: true, timeoutMs: 0 } as const
  const command = await sandbox.commands.run('read -r line; echo "$line"', options)
  const endless = new ReadableStream({ start: (controller) => controller.enqueue(Buffer.alloc(100_000)) })
  const upload = sandbox.files.write('precious', endless, { useOctetStream: true }).catch((error) => error)
  const staged = async () => (await sandbox.commands.run('ls /.berth/uploads', { user: 'root' })).stdout
  await until(staged)

  await kill('control', '')
  expect(await upload).toBeInstanceOf(Error)
  await expect(command.wait()).rejects.toThrow()
  expect(await sandbox.files.read('precious')).toBe('old')
  expect(await staged()).toBe('')
  const again = await sandbox.commands.connect(command.pid)
  await again.sendStdin('still here\n')
  expect((await again.wait()).stdout).toBe('still here\n')
  await witness.step()
})

test('after all those crashes, deleting the last sandbox leaves no guest, snapshot or taken slot', async () => {
  await witness.sandbox.kill()
  await until(() => folders().length + pathsIn(server, 'snapshots/*').length === 0)
  expect(await workersOf(server)).toMatchObject([{ sandboxes: 0 }, { sandboxes: 0 }])
})
