import type { Clock } from '../common/clock.ts'
import type { Log } from '../common/log.ts'
import type { ControlPlane } from '../control/control-plane.ts'
import type { Replicas } from '../control/replicas.ts'
import type { Signer } from '../control/signer.ts'
import type { Router } from '../routing/router.ts'
import type { Resources } from '../wire/cluster-calls.ts'

export interface BuildParts {
  control: ControlPlane
  router: Router
  signer: Pick<Signer, 'token'>
  replicas: Pick<Replicas, 'isAlive'>
  /** The most that a template or a sandbox may ask for. A build's own disk is this large. */
  maxResources: Resources
  pipIndexUrl?: string
  sweepMs: number
  newId(): string
  clock: Clock
  log: Log
}
