import assert from 'node:assert/strict'
import { KiB } from '../src/common/limits.ts'
import { Verifier } from '../src/identity/key-bundle.ts'
import { systemClock } from '../src/linux/clock.ts'
import { capabilityOf, encodeFrame, FrameType } from '../src/wire/frame.ts'
import { operations } from '../src/wire/operations.ts'
import { Admission } from '../src/worker/admission.ts'
import type { Server } from '../test/support/server.ts'
import { StandInEdge } from '../test/support/stand-in-edge.ts'
import { Endpoint } from './endpoint.ts'
import { wrk } from './load.ts'
import { elapsed, type Row, RUNS, repeat, summarize } from './report.ts'
import { create } from './target.ts'
import { cpuMeter } from './usage.ts'

const CHECKS = 200_000

/** The worker's own check, from the frame's bytes to the verdict, beside all the CPU time that a small read takes. */
export async function* admission(server: Server): AsyncGenerator<Row> {
  const sandbox = await create(server.client)
  const endpoint = Endpoint.of(sandbox, server.url)
  await endpoint.write('small', 'x'.repeat(KiB))
  const cpu = cpuMeter(server)
  const requests = await repeat(RUNS, async () => {
    const before = cpu()
    const { count } = await wrk(endpoint.fileUrl('small'), endpoint.headers(), 32, KiB)
    return ((cpu() - before) * 1000) / count
  })

  using edge = new StandInEdge(server)
  const [target, verifier] = [edge.capture(sandbox), new Verifier()]
  verifier.install(edge.signer.bundle)
  const standing = { identity: target.execution, isFenced: false, leaseEnds: Infinity, openBridge: {} }
  const check = new Admission(verifier, systemClock, () => standing as never, Boolean)
  const frame = encodeFrame(FrameType.open, 1, { capability: edge.sign(target, 'readFile') })
  const admitMany = async () => {
    for (let done = 0; done < CHECKS; done++)
      assert.ok(Object(check.admit(capabilityOf(frame), edge.identity, operations.readFile.code)).bridge)
  }
  const checks = await repeat(RUNS, async () => ((await elapsed(admitMany)) * 1000) / CHECKS)
  await sandbox.kill()
  yield summarize('admission with a known capability', 'µs', checks, { "a small read's CPU time": requests })
}
