import { useState } from 'preact/hooks'
import { SECOND } from '../../src/common/limits.ts'
import { useLoad } from '../requests.ts'
import { useTitle } from '../route.ts'
import { useSession } from '../session.ts'
import { Button } from '../ui/button.tsx'
import { Empty, Loading, Notice, PollTrouble } from '../ui/notice.tsx'
import { NewSandbox } from './new-sandbox.tsx'
import { SandboxTable } from './sandbox-table.tsx'
import { Workers } from './workers.tsx'

export function Overview() {
  const { client, may } = useSession()
  const [isCreating, setCreating] = useState(false)
  const { value, error, refresh } = useLoad(
    (signal) =>
      Promise.all([
        may.operate ? client.call('GET /workers', { signal }) : undefined,
        may.read ? Array.fromAsync(client.sandboxes(signal)) : undefined,
      ]),
    [client],
    2 * SECOND,
  )
  const [workers, sandboxes] = value ?? []
  useTitle('Overview')

  return (
    <>
      <div class="heading">
        <h1>Overview</h1>
        {may.change && (
          <Button look="primary" icon="plus" onClick={() => setCreating(true)}>
            New sandbox
          </Button>
        )}
      </div>
      <PollTrouble error={error} />
      {!value && !error && <Loading />}
      {workers && <Workers workers={workers} sandboxes={sandboxes ?? []} onChange={refresh} />}
      <section aria-labelledby="sandboxes" hidden={!value}>
        <h2 id="sandboxes">Sandboxes</h2>
        {!sandboxes ? (
          <Notice tone="plain">
            This key cannot see sandboxes. That takes the scope <code>read</code> or <code>sandboxes</code>.
          </Notice>
        ) : sandboxes.length > 0 ? (
          <SandboxTable sandboxes={sandboxes} />
        ) : (
          <Welcome onCreate={may.change ? () => setCreating(true) : undefined} />
        )}
      </section>
      {isCreating && <NewSandbox onClose={() => setCreating(false)} />}
    </>
  )
}

const Welcome = ({ onCreate }: { onCreate: (() => void) | undefined }) => (
  <div class="card">
    <Empty icon="box" title="No sandboxes yet">
      {onCreate ? (
        <>
          <p>A sandbox is a small Linux machine that can pause, fork and move between workers while it runs.</p>
          <Button onClick={onCreate}>Create your first sandbox</Button>
          <p>Or make one from a terminal, or with any E2B client. It appears here as it starts.</p>
          <pre class="snippet">{'berth create\nberth run python3 -c "print(6 * 7)"'}</pre>
        </>
      ) : (
        <p>This tenant's sandboxes appear here as they start.</p>
      )}
    </Empty>
  </div>
)
