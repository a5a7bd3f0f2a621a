import { chromium } from 'playwright-core'
import { meet } from '../../src/cli/setup/requirements.ts'

/** A Chromium that can reach only this machine. */
export async function launchChromium() {
  const problem = Bun.which('chromium') ? undefined : 'not installed; it is in the package chromium'
  await meet([{ need: 'chromium', package: 'chromium', problem }], console.log)
  return chromium.launch({
    executablePath: Bun.which('chromium') as string,
    timeout: 0,
    args: [
      ...['--disable-gpu', '--disable-quic', '--no-first-run', '--disable-sync', '--no-proxy-server'],
      ...['--disable-background-networking', '--disable-component-update'],
      '--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE *.localhost, EXCLUDE localhost, EXCLUDE 127.0.0.1',
    ],
  })
}
