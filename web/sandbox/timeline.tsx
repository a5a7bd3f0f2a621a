import { useState } from 'preact/hooks'
import { explain } from '../../src/client/explain.ts'
import type { Event } from '../../src/edge/berth/shapes.ts'
import { dateAndTime, exactTime } from '../format.ts'
import { Empty } from '../ui/notice.tsx'
import { usePaged } from '../ui/paged.tsx'
import { Segments } from '../ui/segments.tsx'
import { Sign } from './sign.tsx'

const SUBJECTS = ['All', 'Lifecycle', 'Routing', 'Network'] as const
type Subject = (typeof SUBJECTS)[number]

const subjectOf = ({ kind }: Event): Subject =>
  kind === 'egress' ? 'Network' : kind === 'refusal' || kind === 'repair' ? 'Routing' : 'Lifecycle'

/** Every event in words, newest first. */
export function Timeline({ events }: { events: Event[] }) {
  const [subject, setSubject] = useState<Subject>('All')
  const about = (name: Subject) => events.filter((event) => name === 'All' || subjectOf(event) === name)
  const [rows, more] = usePaged(about(subject).reverse())
  const counts = new Map(SUBJECTS.map((name) => [name, about(name).length]))

  return (
    <div class="card">
      <div class="toolbar">
        <Segments label="Subject" counts={counts} chosen={subject} onChoose={setSubject} />
      </div>
      {rows.length === 0 && <Empty icon="chart" title="Nothing of this kind has happened" />}
      <ol class="events">
        {rows.map((event, index) => (
          <li key={events.length - index}>
            <Sign kind={event.kind} />
            <span>
              {explain(event)}{' '}
              {event.kind === 'refusal' && (
                <code>
                  {event.verdict}: {event.reason}
                </code>
              )}
            </span>
            <time class="mono faint" dateTime={event.at} title={dateAndTime(event.at)}>
              {exactTime(event.at)}
            </time>
          </li>
        ))}
      </ol>
      {more}
    </div>
  )
}
