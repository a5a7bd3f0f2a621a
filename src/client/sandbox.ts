import type { Answer } from '../edge/berth/routes.ts'
import type { entryView } from '../edge/e2b/envd/filesystem-service.ts'
import { ENVD_PORT } from '../wire/guest-layout.ts'
import { type BerthClient, queryString, type Sending } from './client.ts'
import type { Received } from './e2b-routes.ts'

export type FileEntry = Received<ReturnType<typeof entryView>>

/** One sandbox's files and ports. A relative path starts at the home folder of its default user. */
export class SandboxClient {
  private constructor(
    private readonly client: BerthClient,
    readonly id: string,
    readonly access: Answer<'POST /sandboxes/{id}/access'>,
  ) {}

  static async open(client: BerthClient, id: string): Promise<SandboxClient> {
    return new SandboxClient(client, id, await client.call('POST /sandboxes/{id}/access', { id }))
  }

  portUrl(port: number): string {
    return this.access.portOrigin.replace('PORT', String(port))
  }

  /** HTTP to one of its ports, by way of the server's own address. */
  send(port: number, path: string, sending: Sending = {}): Promise<Response> {
    const { accessToken, trafficToken = '' } = this.access
    const [name, token] =
      port === ENVD_PORT ? ['x-access-token', accessToken] : ['e2b-traffic-access-token', trafficToken]
    const target = { 'e2b-sandbox-id': this.id, 'e2b-sandbox-port': String(port), [name]: token }
    const headers = { 'accept-encoding': 'identity', ...sending.headers, ...target }
    // A few compressed bytes from a sandbox could otherwise fill this machine's memory.
    return this.client.send(path, { ...sending, headers, decompress: false })
  }

  /** The response's body is the file's bytes. */
  read(path: string, sending?: Sending): Promise<Response> {
    return this.send(ENVD_PORT, `/files${queryString({ path })}`, sending)
  }

  /** Makes the folders above it, and replaces the file only once all of it has come. Returns its absolute path. */
  async write(path: string, body: Sending['body'], signal?: AbortSignal): Promise<string> {
    const sending = { method: 'POST', headers: { 'content-type': 'application/octet-stream' }, body, signal }
    const response = await this.send(ENVD_PORT, `/files${queryString({ path })}`, sending)
    return ((await response.json()) as [{ path: string }])[0].path
  }

  async stat(path: string): Promise<FileEntry> {
    return (await this.#files<{ entry: FileEntry }>('Stat', { path })).entry
  }

  async list(path: string, depth = 1): Promise<FileEntry[]> {
    return (await this.#files<{ entries: FileEntry[] }>('ListDir', { path, depth })).entries
  }

  async #files<T>(method: string, request: object): Promise<T> {
    const sending = { method: 'POST', headers: { 'content-type': 'application/json' }, body: JSON.stringify(request) }
    return (await (await this.send(ENVD_PORT, `/filesystem.Filesystem/${method}`, sending)).json()) as T
  }
}
