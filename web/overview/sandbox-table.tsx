import { useState } from 'preact/hooks'
import { MiB } from '../../src/common/limits.ts'
import type { Sandbox } from '../../src/edge/berth/shapes.ts'
import { ago, bytes, counted, dateAndTime, nameOf } from '../format.ts'
import { sandboxLink } from '../route.ts'
import { Empty } from '../ui/notice.tsx'
import { usePaged } from '../ui/paged.tsx'
import { Segments } from '../ui/segments.tsx'
import { isInTransit, State } from '../ui/state.tsx'

type Group = 'All' | 'Running' | 'Paused' | 'In trouble'

const groupOf = ({ state }: Sandbox): Group =>
  state === 'paused' ? 'Paused' : state === 'running' || isInTransit(state) ? 'Running' : 'In trouble'

/** A worker must be named whole, or `w1` would find every ID with those two characters. */
function matches({ id, template, execution, metadata }: Sandbox, word: string): boolean {
  const texts = [template, ...Object.entries(metadata).map((pair) => pair.join('='))]
  return (
    id.startsWith(word) ||
    execution?.worker.toLowerCase() === word ||
    texts.some((text) => text.toLowerCase().includes(word))
  )
}

export function SandboxTable({ sandboxes }: { sandboxes: Sandbox[] }) {
  const [search, setSearch] = useState('')
  const [group, setGroup] = useState<Group>('All')
  const words = search.toLowerCase().match(/\S+/g) ?? []
  const found = sandboxes.filter((sandbox) => words.every((word) => matches(sandbox, word)))
  const inGroup = (name: Group) => found.filter((sandbox) => name === 'All' || groupOf(sandbox) === name)
  const groups = new Set<Group>(['All', 'Running', 'Paused', ...found.map(groupOf), group])
  const [rows, more] = usePaged(inGroup(group))

  return (
    <div class="card">
      <div class="toolbar">
        <Segments
          label="State"
          counts={new Map([...groups].map((name) => [name, inGroup(name).length]))}
          chosen={group}
          onChoose={setGroup}
        />
        <input
          type="search"
          aria-label="Search sandboxes"
          placeholder="Search by ID, worker, template or metadata"
          onInput={({ currentTarget }) => setSearch(currentTarget.value)}
        />
      </div>
      {rows.length === 0 ? (
        <Empty icon="box" title="No sandbox matches" />
      ) : (
        <table>
          <thead>
            <tr>
              <th class="main">Sandbox</th>
              <th>State</th>
              <th class="short">Worker</th>
              <th class="wide">Template</th>
              <th class="wide">Size</th>
              <th class="wide">Started</th>
            </tr>
          </thead>
          <tbody>
            {rows.map((sandbox) => (
              <Row key={sandbox.id} sandbox={sandbox} />
            ))}
          </tbody>
        </table>
      )}
      {more}
    </div>
  )
}

const Row = ({ sandbox }: { sandbox: Sandbox }) => (
  <tr class="linked">
    <td>
      <a class={sandbox.metadata.name ? undefined : 'mono'} href={sandboxLink(sandbox.id)}>
        <bdi>{nameOf(sandbox)}</bdi>
      </a>
      {sandbox.metadata.name && <span class="mono faint aside wide">{sandbox.id}</span>}
    </td>
    <td>
      <State name={sandbox.state} />
    </td>
    <td>{sandbox.execution?.worker ?? <span class="faint">none</span>}</td>
    <td class="wide">{sandbox.template}</td>
    <td class="wide faint">
      {counted(sandbox.cpus, 'CPU')}, {bytes(sandbox.memoryMiB * MiB)}
    </td>
    <td class="wide faint" title={dateAndTime(sandbox.startedAt)}>
      {ago(sandbox.startedAt)}
    </td>
  </tr>
)
