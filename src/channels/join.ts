import { randomBytes } from 'node:crypto'
import { connect } from 'node:tls'
import { BerthError, hasCode, messageOf } from '../common/errors.ts'
import type { WorkerId } from '../identity/execution.ts'
import { client } from '../wire/contract.ts'
import { type Credential, joinCalls, joinProof, type Membership } from '../wire/join-calls.ts'
import { Rpc } from '../wire/rpc.ts'
import { hostAndPort, JOIN_MS } from './cluster-network.ts'
import { generatePeerKey } from './peer-keys.ts'
import { SocketLink } from './socket-link.ts'

/** Has the control plane certify a new key for this worker. Fails with `no_answer` if it cannot be reached. */
export async function join(
  address: string,
  worker: WorkerId,
  { trustKey, credential }: { trustKey: string; credential: Credential },
): Promise<Membership & { key: string }> {
  // The proof below stands in for a CA.
  const socket = connect({ ...hostAndPort(address), minVersion: 'TLSv1.3', rejectUnauthorized: false })
  const link = new SocketLink(socket)
  const rpc = new Rpc(link)
  link.onFrame = (frame) => void rpc.receive(frame)
  link.onClose = (reason) => rpc.close(reason)
  const deadline = setTimeout(() => link.close(new Error('it did not answer')), JOIN_MS)
  try {
    const [control, nonce] = [client(joinCalls, rpc.call), randomBytes(32).toString('hex')]
    const { proof } = await control.prove({ nonce })
    if (proof !== joinProof(trustKey, nonce, socket.getPeerCertificate().raw)) {
      const secret = credential.kind === 'join' ? 'join token' : 'trust key'
      throw new BerthError('unauthenticated', `the ${secret} is not that of the control plane at ${address}`)
    }
    const { key, publicKey } = generatePeerKey()
    return { ...(await control.join({ worker, credential, publicKey })), key }
  } catch (error) {
    throw hasCode(error, 'no_answer')
      ? new BerthError('no_answer', `cannot reach the control plane at ${address}: ${messageOf(error)}`)
      : error
  } finally {
    clearTimeout(deadline)
    link.close(new Error('the join is over'))
  }
}
