import { expect, test } from 'bun:test'
import { join } from 'node:path'
import { run } from '../../src/common/run.ts'
import { Server } from '../support/server.ts'
import { StandInEdge } from '../support/stand-in-edge.ts'
import { until } from '../support/until.ts'
import { Mover } from './mover.ts'
import { presentStale } from './soak.ts'
import { IDENTITY, LEDGER, Subject } from './subject.ts'
import { FULL_PLAN, Tally } from './tally.ts'

test('a short soak has no wrong answer, repeated effect, lost byte, dropped connection or error', async () => {
  const lines = await run([process.execPath, join(import.meta.dir, 'main.ts'), '--operations=30000', '--moves=16'])
  expect(lines.at(-1)).toStartWith('The soak passed')
}, 300_000)

test("each of the soak's checks fails when what it looks for happens", async () => {
  const server = await Server.start()
  try {
    const tally = new Tally()
    const subject = await Subject.start(server, tally)
    const [{ sandbox }, connection, mover] = [subject, subject.connect(), new Mover(subject)]
    await subject.perform('appends', connection)
    await subject.perform('commands', connection)
    await mover.move('first')
    expect(tally.examples).toEqual([])

    // What the replaced execution would answer.
    await sandbox.files.write(IDENTITY, `${sandbox.sandboxId} 1\n`)
    await subject.perform('reads', connection)
    await sandbox.files.remove(IDENTITY)
    await subject.perform('reads', connection)
    await subject.stamp(2)
    // The first effect twice, and the second never. And a byte on the terminal that nobody typed.
    await sandbox.commands.run(`sed -i '1p; 2d' ${LEDGER}; echo -n x >/dev/pts/0`)
    await mover.move('second')
    await mover.close()
    await subject.audit()

    using edge = new StandInEdge(server)
    const current = edge.capture(sandbox)
    for (const choice of [0, 1]) await presentStale(edge, current, () => choice, tally)
    process.kill(server.pidOf('control'), 'SIGKILL')
    await until(() => tally.faults.dropped)
    await server.healthy()

    expect(tally.faults).toMatchObject({ wrongExecution: 1, errors: 1, repeated: 1, missing: 1, staleUnrefused: 1 })
    expect(tally.results(FULL_PLAN).filter(({ isMet }) => isMet)).toEqual([])
  } finally {
    await server.close()
  }
})
