import type { ComponentType } from 'preact'
import { useEffect, useRef } from 'preact/hooks'
import { hasCode } from '../../src/common/errors.ts'
import { SECOND } from '../../src/common/limits.ts'
import type { Event, Sandbox } from '../../src/edge/berth/shapes.ts'
import { nameOf, sentence } from '../format.ts'
import { useLoad } from '../requests.ts'
import { HOME, sandboxLink, useTitle } from '../route.ts'
import { useSession } from '../session.ts'
import { Icon } from '../ui/icon.tsx'
import { Empty, Loading, Notice, PollTrouble } from '../ui/notice.tsx'
import { isInTransit, State } from '../ui/state.tsx'
import { Actions } from './actions.tsx'
import { Details } from './details.tsx'
import { Files } from './files.tsx'
import { Lanes } from './lanes.tsx'
import { Ports } from './ports.tsx'
import { Shell } from './shell.ts'
import { Terminal } from './terminal.tsx'
import { Timeline } from './timeline.tsx'
import { Usage } from './usage.tsx'

type Panel = ComponentType<{ sandbox: Sandbox; events: Event[] }>

const tabs: { name: string; Panel: Panel; needsAccess?: true }[] = [
  { name: 'terminal', Panel: Terminal, needsAccess: true },
  { name: 'files', Panel: whileAwake(Files), needsAccess: true },
  { name: 'ports', Panel: whileAwake(Ports), needsAccess: true },
  { name: 'timeline', Panel: Timeline },
  { name: 'usage', Panel: whileAwake(Usage) },
]

/** A panel that has nothing to show of a sandbox that is not on a worker. It stays through a move. */
function whileAwake(Inner: Panel): Panel {
  return (props) => {
    const { state } = props.sandbox
    if (state === 'running' || isInTransit(state)) return <Inner {...props} />
    return (
      <div class="card">
        <Empty
          icon={state === 'paused' ? 'pause' : 'box'}
          title={`This sandbox ${state === 'ended' ? 'has' : 'is'} ${state}`}
        >
          {state === 'paused' && <p>Looking at it does not wake it. Once it is resumed, this shows again.</p>}
        </Empty>
      </div>
    )
  }
}

function troubleOf({ state, reason, execution }: Sandbox): string | undefined {
  if (state === 'unreachable')
    return `Its worker ${execution?.worker} has stopped answering. It carries on if the worker comes back, or it can be recovered from a snapshot.`
  if (state === 'lost') return `${sentence(`it was lost: ${reason}`)} It can be recovered from a snapshot.`
  return state === 'ended' ? sentence(`it has ended: ${reason}`) : undefined
}

export function SandboxPage({ id, tab }: { id: string; tab: string | undefined }) {
  const { client, may } = useSession()
  const { value, error, refresh } = useLoad(
    (signal) =>
      Promise.all([
        client.call('GET /sandboxes/{id}', { id, signal }),
        client.call('GET /sandboxes/{id}/events', { id, signal }),
      ]),
    [client, id],
    1.5 * SECOND,
  )
  const [sandbox, events = []] = value ?? []
  const heading = useRef<HTMLHeadingElement>(null)
  useTitle(sandbox ? nameOf(sandbox) : id)
  useEffect(() => () => Shell.closeIfUnused(id), [id])
  // Screen readers start from the new page's name, unless the terminal has already taken the keyboard.
  useEffect(() => {
    if (document.activeElement === document.body) heading.current?.focus()
  }, [Boolean(sandbox)])

  const offered = tabs.filter(({ needsAccess }) => may.change || !needsAccess)
  const chosen = offered.find(({ name }) => name === tab) ?? (offered[0] as (typeof tabs)[number])
  const trouble = sandbox && troubleOf(sandbox)

  return (
    <>
      <a class="back" href={HOME}>
        <Icon name="back" />
        Overview
      </a>
      {!sandbox && hasCode(error, 'not_found') ? (
        <Empty icon="box" title="There is no such sandbox">
          <p>It ended over a day ago, or it is another tenant's.</p>
        </Empty>
      ) : (
        <PollTrouble error={error} />
      )}
      {!sandbox && !error && <Loading />}
      {sandbox && (
        <>
          <div class="heading">
            <div class="title">
              <h1 ref={heading} tabIndex={-1}>
                <bdi>{nameOf(sandbox)}</bdi>
              </h1>
              <span class="pill" role="status">
                <State name={sandbox.state} />
                {sandbox.execution && ` on ${sandbox.execution.worker}`}
              </span>
            </div>
            {may.change && <Actions sandbox={sandbox} onChange={refresh} />}
          </div>
          {trouble && <Notice tone={sandbox.state === 'ended' ? 'plain' : 'bad'}>{trouble}</Notice>}
          <Lanes events={events} />
          <nav class="tabs" aria-label="Views of this sandbox">
            {offered.map(({ name }) => (
              <a key={name} href={sandboxLink(id, name)} aria-current={name === chosen.name ? 'page' : undefined}>
                {name}
              </a>
            ))}
          </nav>
          <div class="columns">
            <section aria-label={chosen.name}>
              <chosen.Panel sandbox={sandbox} events={events} />
            </section>
            <Details sandbox={sandbox} onChange={refresh} />
          </div>
        </>
      )}
    </>
  )
}
