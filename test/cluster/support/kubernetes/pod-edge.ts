import { ClusterNetwork } from '../../../../src/channels/cluster-network.ts'
import { generatePeerKey } from '../../../../src/channels/peer-keys.ts'
import { HOUR } from '../../../../src/common/limits.ts'
import { certify } from '../../../../src/control/certificates.ts'
import { type Keys, openKeys } from '../../../../src/control/keyring.ts'
import { identityOf } from '../../../../src/control/lifecycle/machine.ts'
import type { SandboxId, WorkerId } from '../../../../src/identity/execution.ts'
import { query } from '../../../support/postgres-client.ts'
import { StandInEdge, type Target } from '../../../support/stand-in-edge.ts'
import type { Release } from './release.ts'

const WORKER_PORT = 7401

/** A stand-in edge with a release's keys. Like a stale route, it goes on dialling the address that a worker first had. */
export class PodEdge extends StandInEdge {
  readonly #addresses = new Map<string, string>()

  private constructor(
    private readonly release: Release,
    private readonly keys: Keys,
  ) {
    super(release.server, undefined, keys.secrets)
  }

  static async of(release: Release): Promise<PodEdge> {
    const [{ value }] = await query(release.databaseUrl, "SELECT value FROM settings WHERE name = 'keys'")
    return new PodEdge(release, openKeys(value, (await release.keys()).BERTH_MASTER_KEY as string))
  }

  async select({ sandboxId }: { sandboxId: string }): Promise<Target> {
    const [row] = await query(this.release.databaseUrl, 'SELECT state_json FROM sandboxes WHERE id = $1', [sandboxId])
    const state = JSON.parse(row.state_json)
    return { execution: identityOf(sandboxId as SandboxId, state), history: state.history }
  }

  override async dial(worker: WorkerId) {
    const address = this.#addresses.get(worker) ?? (await this.release.pod(worker)).address
    this.#addresses.set(worker, address)
    const { key, publicKey } = generatePeerKey()
    const certificate = await certify(this.keys.clusterAuthority, { role: 'control' }, publicKey, HOUR)
    const network = new ClusterNetwork({ role: 'control', edge: this.identity }, undefined, { ...certificate, key })
    return network.dial(`tls://${address}:${WORKER_PORT}`, { role: 'worker', worker })
  }
}
