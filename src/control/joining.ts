import type { ServeStranger } from '../channels/cluster-network.ts'
import { BerthError } from '../common/errors.ts'
import type { WorkerId } from '../identity/execution.ts'
import { serve } from '../wire/contract.ts'
import { type Credential, type JoinService, joinCalls, joinProof, trustKeyOf } from '../wire/join-calls.ts'
import { Rpc } from '../wire/rpc.ts'
import { isSameSecret } from './authority.ts'
import { certify } from './certificates.ts'
import type { Fleet } from './fleet.ts'
import type { Keyring } from './keyring.ts'

interface JoinParts {
  joinToken: string
  /** Absent unless pods may join. */
  reviewPod?: (token: string) => Promise<{ name: string; uid: string }>
  certificateMs: number
  keyring: Keyring
  fleet: Fleet
}

/** A join is two calls, and a stranger gets no more. */
const CALLS = 2

/** Certifies workers that show the join token, and pods that Kubernetes vouches for. */
export function serveJoins({ joinToken, reviewPod, certificateMs, keyring, fleet }: JoinParts): ServeStranger {
  async function podUidOf(worker: WorkerId, { kind, token }: Credential): Promise<string | undefined> {
    if (kind === 'join') {
      if (isSameSecret(token, joinToken)) return undefined
      throw new BerthError('unauthenticated', 'the join token is wrong')
    }
    if (!reviewPod)
      throw new BerthError('unauthenticated', 'pods cannot join: the control plane has no --worker-account')
    const pod = await reviewPod(token)
    if (pod.name === worker) return pod.uid
    throw new BerthError('unauthenticated', `that token is for the pod ${pod.name}, and not for ${worker}`)
  }

  return (link, shown) => {
    const service: JoinService = {
      prove: async ({ nonce }) => ({ proof: joinProof(trustKeyOf(joinToken), nonce, shown) }),
      async join({ worker, credential, publicKey }) {
        const podUid = await podUidOf(worker, credential)
        const peer = { role: 'worker', worker, podUid } as const
        return {
          ...(await certify(keyring.keys.clusterAuthority, peer, publicKey, certificateMs)),
          lifeMs: certificateMs,
          cluster: keyring.clusterId,
          podUid,
          lastBoot: (await fleet.find(worker))?.placement.boot ?? 0,
        }
      },
    }
    const rpc = new Rpc(link, serve(joinCalls, service))
    let calls = 0
    link.onFrame = (frame) => {
      if (++calls > CALLS || !rpc.receive(frame)) throw new Error('that is not a join')
    }
  }
}
