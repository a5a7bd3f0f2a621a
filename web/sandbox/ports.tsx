import type { SandboxClient } from '../../src/client/sandbox.ts'
import { MiB } from '../../src/common/limits.ts'
import type { Sandbox } from '../../src/edge/berth/shapes.ts'
import { useLoad } from '../requests.ts'
import { useSession } from '../session.ts'
import { Button } from '../ui/button.tsx'
import { Icon } from '../ui/icon.tsx'
import { Empty, Loading, Notice, Trouble } from '../ui/notice.tsx'
import { usePaged } from '../ui/paged.tsx'
import { reach, readStart } from './guest.ts'

/** A row of the kernel's table of sockets whose state is LISTEN, with its port. */
const LISTENING = /^ *\d+: [0-9A-F]+:([0-9A-F]{4}) [0-9A-F:]+ 0A /gm

async function listening(guest: SandboxClient, signal: AbortSignal) {
  // A kernel without IPv6 has no tcp6.
  const tables = (await guest.list('/proc/self/net')).filter(({ name }) => /^tcp6?$/.test(name))
  const texts = await Promise.all(tables.map(({ path }) => readStart(guest, path, 4 * MiB, signal)))
  const ports = texts.flatMap(({ text }) => [...text.matchAll(LISTENING)].map(([, port]) => Number(`0x${port}`)))
  return [...new Set(ports)].sort((a, b) => a - b).map((port) => ({ port, url: guest.portUrl(port) }))
}

/** Not polled: a request that met a pause could undo it. */
export function Ports({ sandbox: { id, hasPrivatePorts } }: { sandbox: Sandbox }) {
  const { client } = useSession()
  const { value, error, refresh } = useLoad(
    async (signal) => listening(await reach(client, id, signal), signal),
    [client, id],
  )
  const [rows, more] = usePaged(value ?? [])

  return (
    <div class="card">
      <div class="toolbar">
        <h2>Listening ports</h2>
        <Button icon="refresh" onClick={refresh}>
          Refresh
        </Button>
      </div>
      <Trouble error={error} />
      {!value && !error && <Loading />}
      {value?.length === 0 && (
        <Empty icon="plug" title="Nothing is listening">
          <p>Start a server in the terminal, and its address shows here.</p>
          <pre class="snippet">python3 -m http.server 8000 &</pre>
        </Empty>
      )}
      {rows.length > 0 && hasPrivatePorts && (
        <Notice tone="plain">
          Private ports need the header <code>E2b-Traffic-Access-Token</code>, which a link cannot send. To open one in
          a browser, use <code>berth port-forward</code>.
        </Notice>
      )}
      <ul class="ports">
        {rows.map(({ port, url }) => (
          <li key={port}>
            <strong class="mono">{port}</strong>
            <a class="mono" href={url} target="_blank" rel="noopener noreferrer">
              {url}
            </a>
            <Icon name="outside" />
          </li>
        ))}
      </ul>
      {more}
    </div>
  )
}
