import { readFile } from 'node:fs/promises'
import { isIPv6 } from 'node:net'
import { join } from 'node:path'
import { z } from 'zod'
import { BerthError, messageOf } from '../common/errors.ts'
import { SECOND } from '../common/limits.ts'
import { parse } from '../common/parse.ts'

const AUDIENCE = 'berth'
const OWN_ACCOUNT = '/var/run/secrets/kubernetes.io/serviceaccount'
const PATIENCE = 10 * SECOND

const strings = z.array(z.string())
const Review = z.object({
  status: z.object({
    authenticated: z.boolean().optional(),
    audiences: strings.optional(),
    error: z.string().optional(),
    user: z.object({ username: z.string().optional(), extra: z.record(z.string(), strings).optional() }).optional(),
  }),
})

/** Not with `@kubernetes/client-node`: it hands the cluster's CA to an undici dispatcher, which Bun ignores. */
async function review(token: string, credentials: string): Promise<z.infer<typeof Review>> {
  const { KUBERNETES_SERVICE_HOST: host, KUBERNETES_SERVICE_PORT: port = '443' } = process.env
  if (!host) throw new Error('KUBERNETES_SERVICE_HOST is not set, so this replica is not in a pod')
  // The kubelet replaces both files from time to time.
  const [own, ca] = await Promise.all(['token', 'ca.crt'].map((name) => readFile(join(credentials, name), 'utf8')))
  const server = `https://${isIPv6(host) ? `[${host}]` : host}:${port}`
  const response = await fetch(`${server}/apis/authentication.k8s.io/v1/tokenreviews`, {
    method: 'POST',
    headers: { authorization: `Bearer ${own?.trim()}`, 'content-type': 'application/json' },
    body: JSON.stringify({ spec: { token, audiences: [AUDIENCE] } }),
    tls: { ca },
    redirect: 'error',
    signal: AbortSignal.timeout(PATIENCE),
  })
  if (!response.ok) throw new Error(`${server} answered ${response.status}: ${(await response.text()).slice(0, 500)}`)
  return parse(Review, await response.json(), 'TokenReview')
}

/** Tells which pod a token is bound to, if it belongs to `account`, given as NAMESPACE:NAME. */
export function podReviewer(
  account: string,
  credentials = OWN_ACCOUNT,
): (token: string) => Promise<{ name: string; uid: string }> {
  if (!/^[a-z0-9-]+:[a-z0-9.-]+$/.test(account)) {
    throw new BerthError('invalid_argument', `the workers' service account must be NAMESPACE:NAME, not ${account}`)
  }
  const refusal = (why: string) => new BerthError('unauthenticated', `the service-account token ${why}`)
  return async (token) => {
    if (!token.trim()) throw refusal('is empty')
    const { status } = await review(token.trim(), credentials).catch((error) => {
      throw new BerthError('unavailable', `cannot ask Kubernetes about a worker's token: ${messageOf(error)}`)
    })
    if (!status.authenticated) throw refusal(`was refused by Kubernetes: ${status.error ?? 'it is not valid'}`)
    // An authenticator that knows nothing of audiences accepts a token that was meant for another.
    if (!status.audiences?.includes(AUDIENCE)) throw refusal(`is not for the audience ${AUDIENCE}`)
    const { username, extra } = status.user ?? {}
    if (username !== `system:serviceaccount:${account}`) throw refusal(`is that of ${username}, not of ${account}`)
    const [name, uid] = ['name', 'uid'].map((field) => extra?.[`authentication.kubernetes.io/pod-${field}`]?.[0])
    if (!name || !uid) throw refusal('is not bound to a pod')
    return { name, uid }
  }
}
