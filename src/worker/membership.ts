import { lookup } from 'node:dns/promises'
import { readFile } from 'node:fs/promises'
import { hostAndPort, type TlsCredentials } from '../channels/cluster-network.ts'
import { join } from '../channels/join.ts'
import { backoff, type Clock, sleep } from '../common/clock.ts'
import { hasCode, messageOf } from '../common/errors.ts'
import type { Log } from '../common/log.ts'
import type { WorkerId } from '../identity/execution.ts'
import { type Credential, trustKeyOf } from '../wire/join-calls.ts'

interface JoinSettings {
  worker: WorkerId
  /** As HOST:PORT. Each is tried in turn. */
  control: string[]
  joinToken?: string
  trustKey?: string
  /** A file, which the kubelet keeps fresh. */
  serviceAccountToken?: string
}

/** A renewal that fails has two more turns before the certificate expires. */
const RENEWALS_PER_LIFE = 3
const FAILURES_WORTH_A_WORD = 5

/** A worker's place in a cluster that it reaches over TLS. Its key is new at each join, and never stored. */
export class Membership {
  #turn = 0

  constructor(
    private readonly settings: JoinSettings,
    private readonly clock: Clock,
    private readonly log: Log,
  ) {}

  nextAddress(): string {
    const { control } = this.settings
    return `tls://${control[this.#turn++ % control.length]}`
  }

  async controlHosts(): Promise<string[]> {
    const addressesOf = (address: string) => lookup(hostAndPort(`tls://${address}`).host, { all: true }).catch(() => [])
    return (await Promise.all(this.settings.control.map(addressesOf))).flat().map(({ address }) => address)
  }

  /** Waits for a control plane that is out of reach. Fails if it refuses. */
  async join() {
    const { worker, joinToken = '', trustKey = trustKeyOf(joinToken), serviceAccountToken } = this.settings
    for (let failures = 0; ; failures++) {
      const credential: Credential = serviceAccountToken
        ? { kind: 'pod', token: (await readFile(serviceAccountToken, 'utf8')).trim() }
        : { kind: 'join', token: joinToken }
      try {
        return await join(this.nextAddress(), worker, { trustKey, credential })
      } catch (error) {
        if (!hasCode(error, 'no_answer', 'unavailable')) throw error
        if (failures === FAILURES_WORTH_A_WORD) this.log.warn({ reason: messageOf(error) }, 'cannot join; still trying')
        await sleep(this.clock, backoff(failures))
      }
    }
  }

  /** By joining again, so a worker whose token no longer holds drops out when its certificate expires. */
  async keepRenewing(lifeMs: number, renewed: (credentials: TlsCredentials) => void): Promise<never> {
    for (let life = lifeMs; ; ) {
      await sleep(this.clock, life / RENEWALS_PER_LIFE)
      try {
        const { ca, cert, key, lifeMs } = await this.join()
        renewed({ ca, cert, key })
        life = lifeMs
      } catch (error) {
        this.log.warn({ reason: messageOf(error) }, 'cannot renew the certificate')
      }
    }
  }
}
