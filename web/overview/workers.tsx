import { useState } from 'preact/hooks'
import type { Sandbox, Worker } from '../../src/edge/berth/shapes.ts'
import { counted, nameOf, runtimeName } from '../format.ts'
import { useAction } from '../requests.ts'
import { sandboxLink } from '../route.ts'
import { useSession } from '../session.ts'
import { Button } from '../ui/button.tsx'
import { Dialog } from '../ui/dialog.tsx'
import { Notice, Trouble } from '../ui/notice.tsx'
import { State, tones } from '../ui/state.tsx'

const NAMED_AT_MOST = 4

type OnChange = () => Promise<void>

export function Workers(props: { workers: Worker[]; sandboxes: Sandbox[]; onChange: OnChange }) {
  const byWorker = Map.groupBy(props.sandboxes, ({ execution }) => execution?.worker)
  return (
    <section aria-labelledby="workers">
      <h2 id="workers">Workers</h2>
      {props.workers.length === 0 && (
        <Notice tone="plain">
          No worker has joined, so no sandbox can start. Run <code>berth worker</code> on a machine that should host
          them.
        </Notice>
      )}
      <div class="workers">
        {props.workers.map((worker) => (
          <WorkerCard key={worker.id} worker={worker} own={byWorker.get(worker.id) ?? []} onChange={props.onChange} />
        ))}
      </div>
    </section>
  )
}

/** `own` are the tenant's sandboxes there. The worker's count has every tenant's. */
function WorkerCard({ worker, own, onChange }: { worker: Worker; own: Sandbox[]; onChange: OnChange }) {
  const { client } = useSession()
  const [isAsking, setAsking] = useState(false)
  const { busy, error, run } = useAction()
  const { id, state, sandboxes, slots } = worker
  const named = own.slice(0, NAMED_AT_MOST)
  const unnamed = sandboxes - named.length
  const undrain = () => run('undrain', () => client.call('DELETE /workers/{id}/drain', { id }).then(onChange))

  return (
    <article class="card worker" aria-label={`Worker ${id}`}>
      <header>
        <h3>{id}</h3>
        <State name={state} />
        <span class="spacer" />
        {state !== 'unreachable' && (
          <Button isBusy={Boolean(busy)} onClick={state === 'draining' ? undrain : () => setAsking(true)}>
            {state === 'draining' ? 'Undrain' : 'Drain'}
          </Button>
        )}
      </header>
      <p class="usage">
        <span>
          <strong>{sandboxes.toLocaleString()}</strong> of {counted(slots, 'slot')}
        </span>
        <span>{runtimeName(worker.runtime)}</span>
      </p>
      <div class="gauge">
        <span style={{ width: `${(100 * sandboxes) / Math.max(slots, sandboxes, 1)}%` }} hidden={sandboxes === 0} />
      </div>
      <ul class="residents">
        {named.map((sandbox) => (
          <li key={sandbox.id}>
            <a class={`chip ${tones[sandbox.state]}`} href={sandboxLink(sandbox.id)}>
              <bdi>{nameOf(sandbox)}</bdi>
            </a>
          </li>
        ))}
        {unnamed > 0 && named.length > 0 && <li class="faint">and {unnamed.toLocaleString()} more</li>}
        {named.length === 0 && <li class="faint">{sandboxes > 0 ? 'None that this key can see' : 'No sandboxes'}</li>}
      </ul>
      <Trouble error={error} />
      {isAsking && (
        <Dialog
          title={`Drain ${id}?`}
          verb="Drain"
          onSubmit={() => client.call('POST /workers/{id}/drain', { id }).then(onChange)}
          onClose={() => setAsking(false)}
        >
          <p>
            Every tenant's sandboxes move to other workers, and keep their processes and connections. Any for which
            there is no room are paused. {id} takes no more until you undrain it.
          </p>
        </Dialog>
      )}
    </article>
  )
}
