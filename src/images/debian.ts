import { messageOf } from '../common/errors.ts'
import { run } from '../common/run.ts'

export const DEBIAN_SUITE = 'trixie'
export const DEBIAN_KEYRING = '/usr/share/keyrings/debian-archive-keyring.gpg'

/** In namespaces of its own, whatever a tool mounts or starts ends with it, and it ends with this process. */
const ISOLATED = 'setpriv --pdeathsig=KILL unshare --mount --pid --fork --kill-child --mount-proc --'.split(' ')

/** Unpacks Debian packages into a new folder, with apt checking their signatures. Nothing is installed on the host. */
export async function bootstrap(root: string, options: string[], onStep: (step: string) => void): Promise<void> {
  await run(
    [...ISOLATED, 'mmdebstrap', '--mode=root', `--keyring=${DEBIAN_KEYRING}`, ...options, DEBIAN_SUITE, root],
    (line) => {
      const step = /^I: ((?:running apt|downloading|extracting|installing|cleaning).*?)\.*$/.exec(line)?.[1]
      if (step) onStep(step)
    },
  ).catch((error) => {
    throw new Error(messageOf(error).replace(/^setpriv failed/, 'mmdebstrap failed'))
  })
}
