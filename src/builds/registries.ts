import { BerthError } from '../common/errors.ts'
import type { Origin } from './recipe.ts'

const PLAIN_HTTP = /^http:\/\//
const ON_THE_HOST = /^(?:localhost|127\.0\.0\.1)(?::(\d+))?\//
/** skopeo refuses a name that has both, and the digest alone decides. */
const TAG_BEFORE_DIGEST = /:[\w.-]+(?=@)/

/** How an image is pulled: skopeo's arguments, and the port of the host that it needs, if any. */
export function planPull({ image, credentials }: Extract<Origin, { image: string }>, localRegistry?: number) {
  const name = image.replace(PLAIN_HTTP, '').replace(TAG_BEFORE_DIGEST, '')
  const [local, port = '80'] = ON_THE_HOST.exec(name) ?? []
  if (local && Number(port) !== localRegistry) {
    const advice = `the operator can open it to pulls with --local-registry ${port}`
    throw new BerthError('permission_denied', `port ${port} of the server's own machine is closed; ${advice}`)
  }
  const args = [
    `docker://${name.replace(ON_THE_HOST, `localhost:${port}/`)}`,
    ...(local || PLAIN_HTTP.test(image) ? ['--src-tls-verify=false'] : []),
    ...(credentials ? [`--src-username=${credentials.username}`, `--src-password=${credentials.password}`] : []),
  ]
  return { args, hostPort: local ? localRegistry : undefined }
}
