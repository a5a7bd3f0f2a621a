import { expect, test } from 'bun:test'
import { writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { BUN_FLAGS } from '../../../src/wire/guest-layout.ts'
import { expectRefusal, folder, id, json, output, server, shell } from './fixture.ts'

const UNSET = { E2B_API_URL: undefined, E2B_API_KEY: undefined }
const NOWHERE = 'http://127.0.0.1:1'
const ROOT = join(import.meta.dir, '../../..')
const CLI = [...BUN_FLAGS, 'src/main/cli.ts'].join(' ')

/** A server that notes whatever reaches it. */
function bystander() {
  const requests: string[] = []
  const listener = Bun.serve({ hostname: '127.0.0.1', port: 0, fetch: ({ url }) => Response.json(requests.push(url)) })
  return { url: listener.url.origin, requests, [Symbol.dispose]: () => void listener.stop(true) }
}

export function finding() {
  test("takes flags, then variables, then the data folder's file", async () => {
    writeFileSync(join(folder, 'key'), `\ufeff${server.key}\r\n`)
    const wrong = { E2B_API_URL: NOWHERE, E2B_API_KEY: 'wrong' }
    const found = await Promise.all([
      output(`berth ls -q --url ${server.url}/ --key-file key`, wrong),
      output(`berth ls -q --data-dir ${server.dataDir}`, wrong),
      output('berth ls -q', { ...UNSET, BERTH_DATA_DIR: server.dataDir }),
    ])
    expect(found).toEqual(Array(3).fill(`${id}\n`))
    const withFolder = { E2B_API_URL: undefined, E2B_API_KEY: 'wrong', BERTH_DATA_DIR: server.dataDir }
    await expectRefusal('berth ls', 1, /refused the key in E2B_API_KEY.*\n.*berth env/, withFolder)
  })

  test('sends a key to no address but the one that it is kept with, and to no proxy on the way to loopback', async () => {
    using other = bystander()
    const fromFolder = { ...UNSET, BERTH_DATA_DIR: server.dataDir }
    await Promise.all([
      expectRefusal(`berth ls --url ${other.url}`, 1, /there is no key for/, fromFolder),
      expectRefusal('berth ls', 1, /there is no key for/, { ...fromFolder, E2B_API_URL: other.url }),
      expectRefusal(`berth ls --url ${other.url}`, 1, /there is no key for/),
      output(`berth exec ${id.slice(0, 8)} true`, { HTTP_PROXY: other.url, http_proxy: other.url }),
    ])
    expect(other.requests).toEqual([])
  })

  test('names the cause and the next step when there is no server', async () => {
    await Promise.all([
      expectRefusal('berth ls', 1, /no server is known.*\n.*sudo berth up/, { E2B_API_URL: undefined }),
      expectRefusal('berth run true', 125, /no answer from.*\n.*sudo berth up/, { E2B_API_URL: NOWHERE }),
      expectRefusal('berth ls', 1, /E2B_API_URL must be like/, { E2B_API_URL: 'localhost:7480' }),
    ])
  })

  test('serves a user who is not root, and tells one who may not read the data folder what to do', async () => {
    // Only root may be able to enter the checkout, or what is above it, so its parts are mounted where all can.
    const mounts = 'for part in src node_modules; do mkdir /mnt/$part; mount -c --bind $part /mnt/$part; done'
    const open = `cd "$0"; mount -t tmpfs open /mnt; cp package.json tsconfig.json /mnt; ${mounts}; cd /mnt`
    const asNobody = (args: string) =>
      `unshare --mount sh -ec '${open}; exec setpriv --reuid=65534 --regid=65534 \
      --clear-groups node_modules/@oven/bun-linux-x64/bin/bun ${CLI} ${args}' '${ROOT}'`
    expect(await output(asNobody('exec $id whoami'))).toBe('user\n')
    await expectRefusal(asNobody('ls'), 1, /may not read .*\n.*sudo berth env/, {
      ...UNSET,
      BERTH_DATA_DIR: server.dataDir,
    })
  })

  test("a client command loads none of the server's modules", async () => {
    const list = `await (await import('./src/cli/program.ts')).programFor('exec'); console.log(Object.keys(require.cache).join())`
    const { stdout } = await shell(`cd ${ROOT} && bin/bun -e "${list}"`)
    expect(new Set(stdout.match(/(?<=node_modules\/)[\w@.-]+/g))).toEqual(new Set(['commander']))
  })

  test("`env` prints what the data folder's file holds, and `dashboard` an address with the key in its fragment", async () => {
    expect(await output('berth env')).toBe(await Bun.file(join(server.dataDir, 'env')).text())
    expect(await json('berth dashboard --json')).toEqual({ url: `${server.url}/dashboard/#key=${server.key}` })
  })
}
