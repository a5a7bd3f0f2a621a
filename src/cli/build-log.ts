import { setTimeout as sleep } from 'node:timers/promises'
import type { BerthClient } from '../client/client.ts'
import type { E2bRoutes } from '../client/e2b-routes.ts'

const POLL_MS = 250

export interface Build {
  id: string
  build: string
}
type Status = E2bRoutes['GET /templates/{id}/builds/{build}/status']['answer']
export type LogEntry = Status['logEntries'][number]

/** Tools colour their output, and redraw a line with carriage returns. */
export const logText = ({ message }: LogEntry) =>
  (Bun.stripANSI(message).trimEnd().split('\r').at(-1) ?? '').replaceAll(/[\t\n]/g, ' ')

/** Shows a build's log from its start, and with `follow` until the build ends. Returns how the build stands. */
export async function readBuildLog(
  client: BerthClient,
  build: Build,
  show: (entries: LogEntry[]) => unknown,
  { follow = true, signal }: { follow?: boolean; signal?: AbortSignal } = {},
): Promise<Status> {
  for (let logsOffset = 0; ; ) {
    const query = { logsOffset }
    const answer = await client.e2b('GET /templates/{id}/builds/{build}/status', { ...build, query, signal })
    logsOffset += answer.logEntries.length
    if (answer.logEntries.length > 0) await show(answer.logEntries)
    if (follow && answer.status === 'building') await sleep(POLL_MS, undefined, { signal })
    else if (answer.logEntries.length === 0) return answer
  }
}

/** Waits until a template of this name is being built. */
export async function buildUnderWay(client: BerthClient, name: string, signal: AbortSignal): Promise<Build> {
  for (;;) {
    await sleep(POLL_MS, undefined, { signal })
    const template = (await client.e2b('GET /templates', { signal })).find(({ names }) => names.includes(name))
    if (template?.buildStatus === 'building') return { id: template.templateID, build: template.buildID }
  }
}
