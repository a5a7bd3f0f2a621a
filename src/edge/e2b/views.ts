import { MiB, SECOND } from '../../common/limits.ts'
import type { Phase } from '../../control/lifecycle/machine.ts'
import type { Sandbox } from '../../control/store/sandboxes.ts'
import type { Template } from '../../control/templates.ts'
import type { Resources, Sample } from '../../wire/cluster-calls.ts'

// Berth's records as E2B's clients expect them.

/** The version of E2B's agent whose features Berth's has. Clients choose what to send by it. */
export const ENVD_VERSION = '0.6.4'

/** E2B has two states. A lost sandbox is like a paused one in that only a snapshot of it remains. */
export const phasesOf: Record<'running' | 'paused', Phase['name'][]> = {
  running: ['starting', 'activating', 'running', 'saving'],
  paused: ['paused', 'lost'],
}

const names = ({ id, template, spec }: Sandbox) => ({
  sandboxID: id,
  templateID: template,
  alias: spec.alias,
  clientID: 'berth',
  envdVersion: ENVD_VERSION,
})

export const connectionView = (sandbox: Sandbox, domain: string, token: string) => ({
  ...names(sandbox),
  domain,
  envdAccessToken: token,
})

export function sandboxView(sandbox: Sandbox, domain: string) {
  const { resources, metadata, onTimeout, autoResume } = sandbox.spec
  return {
    ...names(sandbox),
    domain,
    state: phasesOf.paused.includes(sandbox.state.phase.name) ? 'paused' : 'running',
    startedAt: new Date(sandbox.startedAt),
    endAt: new Date(sandbox.endsAt),
    cpuCount: resources.cpus,
    memoryMB: resources.memoryMiB,
    diskSizeMB: resources.diskMiB,
    metadata,
    lifecycle: { onTimeout: onTimeout === 'kill' ? 'kill' : 'pause', autoResume },
    volumeMounts: [],
    // A paused sandbox is kept until it is deleted. Python's client fails if these are left out.
    pausedRetentionSeconds: null,
    expiresAt: null,
  }
}

export const snapshotView = ({ id, alias }: Template) => ({ snapshotID: id, names: alias ? [alias] : [] })

export const metricView = (sample: Sample, resources: Resources) => ({
  timestamp: new Date(sample.at),
  timestampUnix: Math.floor(sample.at / SECOND),
  cpuCount: resources.cpus,
  cpuUsedPct: Math.round(sample.cpuPercent * 100) / 100,
  memUsed: sample.memoryBytes,
  memTotal: resources.memoryMiB * MiB,
  memCache: sample.cacheBytes,
  diskUsed: sample.diskBytes,
  diskTotal: resources.diskMiB * MiB,
})
