import { useState } from 'preact/hooks'
import { HOUR, SECOND } from '../../src/common/limits.ts'
import type { Sandbox, Worker } from '../../src/edge/berth/shapes.ts'
import { nameOf } from '../format.ts'
import { useAction, useLoad } from '../requests.ts'
import { go, HOME, sandboxLink } from '../route.ts'
import { useSession } from '../session.ts'
import { Button } from '../ui/button.tsx'
import { Dialog } from '../ui/dialog.tsx'
import type { IconName } from '../ui/icon.tsx'
import { Trouble } from '../ui/notice.tsx'
import { Shell } from './shell.ts'

/** What a sandbox is given when it is resumed, forked or extended from here. */
export const AN_HOUR = { timeout: HOUR / SECOND }

export interface Changing {
  sandbox: Sandbox
  onChange(): Promise<void>
}
type Asking = Changing & { onClose(): void }

export function Actions({ sandbox, onChange }: Changing) {
  const { client } = useSession()
  const { busy, error, run } = useAction()
  const [asking, setAsking] = useState<keyof typeof dialogs>()
  const { id, state } = sandbox
  const isRunning = state === 'running'
  if (state === 'ended' && !asking) return null

  async function fork(): Promise<void> {
    const [copy] = await client.e2b('POST /sandboxes/{id}/fork', { id, body: AN_HOUR })
    if (!copy || 'error' in copy) throw new Error(copy?.error.message)
    go(sandboxLink(copy.sandbox.sandboxID))
  }

  const acts = (name: string, icon: IconName, isPossible: boolean, act: () => Promise<unknown>) => (
    <Button
      icon={icon}
      look={name === 'Resume' ? 'primary' : undefined}
      isBusy={busy === name}
      isDisabled={Boolean(busy) || !isPossible}
      onClick={() => run(name, () => act().then(onChange))}
    >
      {name}
    </Button>
  )
  const asks = (name: keyof typeof dialogs, icon: IconName, isPossible: boolean) => (
    <Button icon={icon} isDisabled={Boolean(busy) || !isPossible} onClick={() => setAsking(name)}>
      {name}
    </Button>
  )
  const Question = asking && dialogs[asking]

  return (
    <>
      <div class="actions">
        {state === 'paused'
          ? acts('Resume', 'play', true, () => client.e2b('POST /sandboxes/{id}/connect', { id, body: AN_HOUR }))
          : state === 'lost' || state === 'unreachable'
            ? asks('Recover', 'recover', true)
            : acts('Pause', 'pause', isRunning, () => client.e2b('POST /sandboxes/{id}/pause', { id }))}
        {asks('Move', 'move', isRunning)}
        {acts('Fork', 'fork', isRunning, fork)}
        {asks('Remove', 'remove', true)}
      </div>
      <Trouble error={error} />
      {Question && <Question sandbox={sandbox} onChange={onChange} onClose={() => setAsking(undefined)} />}
    </>
  )
}

function Move({ sandbox: { id, execution }, onChange, onClose }: Asking) {
  const { client, may } = useSession()
  const { value: workers = [] } = useLoad(
    async (signal): Promise<Worker[]> => (may.operate ? client.call('GET /workers', { signal }) : []),
    [client],
  )
  const move = (worker?: string) => client.call('POST /sandboxes/{id}/move', { id, body: { worker } }).then(onChange)
  return (
    <Dialog
      title="Move this sandbox"
      verb="Move"
      onSubmit={({ worker }) => move(worker || undefined)}
      onClose={onClose}
    >
      <p>Its memory and disk go to another worker. Processes, terminals and connections to its ports carry on.</p>
      <label class="field">
        To
        <select name="worker">
          <option value="">Any other worker</option>
          {workers.map(({ id, state, sandboxes, slots }) => (
            <option key={id} value={id} disabled={state !== 'ready'}>
              {id} ({id === execution?.worker ? 'where it is' : state === 'ready' ? `${slots - sandboxes} free` : state}
              )
            </option>
          ))}
        </select>
      </label>
    </Dialog>
  )
}

function Recover({ sandbox: { id }, onChange, onClose }: Asking) {
  const { client } = useSession()
  const recover = (snapshot?: string) =>
    client.call('POST /sandboxes/{id}/recover', { id, body: { snapshot } }).then(onChange)
  return (
    <Dialog
      title="Go back to a snapshot?"
      verb="Recover"
      isDangerous
      onSubmit={({ snapshot }) => recover(snapshot?.trim() || undefined)}
      onClose={onClose}
    >
      <p>The sandbox starts again from the snapshot. All that has happened in it since then is given up.</p>
      <label class="field">
        Snapshot
        <input name="snapshot" placeholder="The one that it last resumed from" autocomplete="off" />
      </label>
    </Dialog>
  )
}

function Remove({ sandbox, onClose }: Asking) {
  const { client } = useSession()
  async function remove(): Promise<void> {
    await client.e2b('DELETE /sandboxes/{id}', { id: sandbox.id })
    Shell.find(sandbox.id)?.close()
    go(HOME)
  }
  return (
    <Dialog title="Remove this sandbox?" verb="Remove" isDangerous onSubmit={remove} onClose={onClose}>
      <p>
        This ends <bdi class="strong">{nameOf(sandbox)}</bdi> and deletes its memory and files. It cannot be undone.
      </p>
    </Dialog>
  )
}

const dialogs = { Move, Recover, Remove }
