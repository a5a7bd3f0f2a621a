import type { Clock } from '../common/clock.ts'
import { BerthError } from '../common/errors.ts'
import type { Log } from '../common/log.ts'
import type { ControlPlane } from '../control/control-plane.ts'
import type { Replicas } from '../control/replicas.ts'
import type { Signer } from '../control/signer.ts'
import type { Router } from '../routing/router.ts'
import type { Resources } from '../wire/cluster-calls.ts'

/** What the installation and its operator decide. */
export interface BuildSettings {
  /** The most that a template or a sandbox may ask for. A build's own disk is this large. */
  maxResources: Resources
  /** The most that one tenant's builds may keep in the store. */
  storeMiB: number
  /** The port of a registry on the workers' own loopback. */
  localRegistry?: number
  pipIndexUrl?: string
  /** Changes with the code of the interpreter's server. */
  interpreterBuild: string
}

export interface BuildParts extends BuildSettings {
  control: ControlPlane
  router: Router
  signer: Pick<Signer, 'token'>
  replicas: Pick<Replicas, 'isAlive'>
  sweepMs: number
  newId(): string
  clock: Clock
  log: Log
}

/** The control plane has no way of its own to the store, and any worker will do. */
export async function storeOf({ control: { fleet } }: BuildParts) {
  const worker = await fleet.anyLive()
  if (!worker) throw new BerthError('unavailable', 'no worker is reachable')
  return fleet.call(worker)
}
