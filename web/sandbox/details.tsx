import type { ComponentChildren } from 'preact'
import { HOUR, MiB, SECOND } from '../../src/common/limits.ts'
import { ago, bytes, counted, duration, runtimeName } from '../format.ts'
import { useAction } from '../requests.ts'
import { useSession } from '../session.ts'
import { Button } from '../ui/button.tsx'
import { Trouble } from '../ui/notice.tsx'
import { AN_HOUR, type Changing } from './actions.tsx'

const Fact = ({ name, children }: { name: string; children: ComponentChildren }) => (
  <div>
    <dt>{name}</dt>
    <dd>{children}</dd>
  </div>
)

export function Details({ sandbox, onChange }: Changing) {
  const { client, may } = useSession()
  const { busy, error, run } = useAction()
  const { id, execution } = sandbox
  const metadata = Object.entries(sandbox.metadata).filter(([name]) => name !== 'name')
  const left = sandbox.state === 'running' ? Math.max(Date.parse(sandbox.endsAt) - Date.now(), SECOND) : undefined
  const extend = () => client.e2b('POST /sandboxes/{id}/connect', { id, body: AN_HOUR }).then(onChange)

  return (
    <aside class="details" aria-label="Details">
      <dl>
        <Fact name="ID">
          <span class="mono whole">{id}</span>
        </Fact>
        <Fact name="Template">{sandbox.template}</Fact>
        {execution && <Fact name="Execution">{execution.generation}</Fact>}
        {execution?.runtime && <Fact name="Runtime">{runtimeName(execution.runtime)}</Fact>}
        <Fact name="Size">
          {counted(sandbox.cpus, 'CPU')}, {bytes(sandbox.memoryMiB * MiB)}
        </Fact>
        <Fact name="Disk">{bytes(sandbox.diskMiB * MiB)}</Fact>
        <Fact name="Started">{ago(sandbox.startedAt)}</Fact>
        {left && <Fact name="Times out">in {duration(left)}</Fact>}
      </dl>
      {may.change && left && left < HOUR / 2 && (
        <Button isBusy={Boolean(busy)} onClick={() => run('extend', extend)}>
          Extend to an hour
        </Button>
      )}
      <Trouble error={error} />
      {metadata.length > 0 && (
        <>
          <h2>Metadata</h2>
          <dl>
            {metadata.map(([name, value]) => (
              <Fact key={name} name={name}>
                {value}
              </Fact>
            ))}
          </dl>
        </>
      )}
    </aside>
  )
}
