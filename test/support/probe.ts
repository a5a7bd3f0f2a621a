import { expect } from 'bun:test'
import { randomUUID } from 'node:crypto'
import type { Sandbox } from 'e2b'
import type { Outcome, Presentation, StandInEdge, Target } from './stand-in-edge.ts'

/** Asks for a new folder, which shows afterwards whether the request reached a guest. */
export async function probe(edge: StandInEdge, target: Target, options?: Presentation) {
  const path = `/tmp/probe-${randomUUID()}`
  return { path, outcome: await edge.present(target, 'makeDirectory', { path }, options) }
}

type Probed = Awaited<ReturnType<typeof probe>>

export async function expectServed({ path, outcome }: Probed, sandbox: Sandbox): Promise<void> {
  expect(outcome.verdict).toBe('Accept')
  expect(await sandbox.files.exists(path)).toBe(true)
}

/** The look goes through the same bridge and agent as the probe would have, and so comes after it. */
export async function expectRefused({ path, outcome }: Probed, verdict: object, ...sandboxes: Sandbox[]) {
  expect(outcome).toEqual({ ...verdict, forwarded: false } as Outcome)
  for (const sandbox of sandboxes) expect(await sandbox.files.exists(path)).toBe(false)
}
