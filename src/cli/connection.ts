import { readFileSync } from 'node:fs'
import { type Command, Option } from 'commander'
import { BerthClient } from '../client/client.ts'
import { hasCode } from '../common/errors.ts'
import { DEFAULT_DATA_FOLDER, envFileIn, isLoopback, readEnvFile } from './env-file.ts'
import { mistake } from './failure.ts'
import { variable } from './secrets.ts'
import { isOrigin, origin, path } from './values.ts'

export interface ConnectionOptions {
  url?: string
  keyFile?: string
  dataDir?: string
}

/** One place that may name a server, a key or both. */
interface Source {
  url?: string
  key?: string
  /** What to call the key's place in a message. */
  name: string
}

const GROUP = 'Finding the server:'

/** Adds the flags that `connect` takes. */
export const withConnection = (command: Command) =>
  command
    .addOption(
      new Option('--url <url>', "the server's address (default: E2B_API_URL)").argParser(origin).helpGroup(GROUP),
    )
    .addOption(
      new Option('--key-file <file>', 'a file that holds the key (default: E2B_API_KEY)')
        .argParser(path)
        .helpGroup(GROUP),
    )
    .addOption(
      new Option('--data-dir <folder>', 'take both from the data folder of a `berth up`')
        .argParser(path)
        .helpGroup(GROUP),
    )

function dataFolder(folder: string): Source {
  const name = envFileIn(folder)
  try {
    const found = readEnvFile(name)
    if (found && !found.url) throw mistake(`${name} has no E2B_API_URL; \`berth up\` writes it again`)
    return { name, url: found?.url, key: found?.apiKey }
  } catch (error) {
    if (!hasCode(error, 'EACCES')) throw error
    throw mistake(`this user may not read ${name}\nSet E2B_API_URL and E2B_API_KEY, as with: eval "$(sudo berth env)"`)
  }
}

/** In order of precedence. A later one is read only if it is needed. */
function* sources({ url, keyFile, dataDir }: ConnectionOptions): Generator<Source> {
  const key = keyFile && new TextDecoder().decode(readFileSync(keyFile)).trim()
  if (keyFile && !key) throw mistake(`${keyFile} is empty, and should hold a key`)
  yield { name: '--url', url }
  if (keyFile) yield { name: keyFile, key }
  if (dataDir) return yield dataFolder(dataDir)
  yield { name: 'E2B_API_KEY', url: variable('E2B_API_URL'), key: variable('E2B_API_KEY') }
  yield dataFolder(variable('BERTH_DATA_DIR') ?? DEFAULT_DATA_FOLDER)
}

function serverAt(url: string): string {
  if (!isOrigin(url)) throw mistake('E2B_API_URL must be like http://127.0.0.1:7480')
  return new URL(url).origin
}

/** The server's address, its key, and where that came from. A key that is kept with an address goes to no other. */
export function findServer(options: ConnectionOptions): { url: string; key: string; keyFrom: string } {
  let url: string | undefined
  let keyed: Source | undefined
  let last = ''
  for (const source of sources(options)) {
    url ??= source.url && serverAt(source.url)
    if (source.key && (!source.url || serverAt(source.url) === url)) keyed ??= source
    last = source.name
    if (!url || !keyed?.key) continue
    if (!/^[!-~]+$/.test(keyed.key)) throw mistake(`${keyed.name} must hold one key and nothing else`)
    return { url, key: keyed.key, keyFrom: keyed.name }
  }
  if (url) throw mistake(`there is no key for ${url}\nSet E2B_API_URL and E2B_API_KEY together, or pass --key-file`)
  throw mistake(
    `no server is known, as there is no ${last}\nStart one with \`sudo berth up\`, or set E2B_API_URL and E2B_API_KEY`,
  )
}

/** Bun's `fetch` would hand even a loopback request, with its key, to the proxy that HTTP_PROXY names. */
function exemptFromProxy({ hostname }: URL): void {
  if (!isLoopback(hostname)) return
  const others = (process.env.no_proxy || process.env.NO_PROXY)?.split(',') ?? []
  process.env.no_proxy = process.env.NO_PROXY = [...new Set([...others, hostname])].filter(Boolean).join()
}

export function clientOf({ url, key }: { url: string; key: string }): BerthClient {
  exemptFromProxy(new URL(url))
  return new BerthClient(url, key)
}

export const connect = (options: ConnectionOptions) => clientOf(findServer(options))
