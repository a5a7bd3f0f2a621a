import type { ExecutionIdentity } from '../identity/execution.ts'
import type { KeyBundle } from '../identity/key-bundle.ts'
import type { EgressPolicy } from './egress.ts'

/** The gateway's own activation state. */
export interface GatewayState {
  identity: ExecutionIdentity
  egress: EgressPolicy
}

export type Served = { sandbox: string; generation: number }

/** The sandbox manager's calls to a bridge. They have no schemas, which keeps each bridge process small. */
export interface BridgeCalls {
  /** Returns the sandbox and generation that it serves. The first call of its life decides those. */
  identify(claim: Served): Promise<Served>
  /** The manager has verified the transport: greet the agent, and carry the manager's own streams. */
  release(): Promise<void>
  /** Carries callers' streams, until the next fence or the end of this connection. */
  open(state: GatewayState): Promise<void>
  /** Detaches every stream, and thaws the guest so that it can be saved. */
  fence(): Promise<void>
  /** While this is true, the guest is not frozen for being idle. */
  keepAwake(isKept: boolean): Promise<void>
  /** Resets the guest's outbound connections, which this process's end would pass off as finished. */
  resetOutbound(): Promise<void>
  /** The uptime at which the guest must freeze, and the keys to verify with until then. */
  lease(request: { until: number; keys: KeyBundle | undefined }): Promise<void>
}

export const BRIDGE_SOCKET = 'bridge.sock'
export const BRIDGE_TRANSPORT_FD = 3
export const BRIDGE_FREEZER_FD = 4

/** A bridge's uid is this plus its PID, which no other live process has. */
export const BRIDGE_UID_BASE = 1_900_000_000

export interface BridgeConfig {
  /** An empty folder that becomes the bridge's root. */
  jail: string
  /** What to write to the freezer's descriptor. */
  freezer: { freeze: string; thaw: string }
  freezesWhenIdle: boolean
}
