import { useState } from 'preact/hooks'
import { explain } from '../../src/client/explain.ts'
import type { Event } from '../../src/edge/berth/shapes.ts'
import { clockTime, duration } from '../format.ts'
import { type Bar, layOut, type Mark, NO_WORKER } from './lane-layout.ts'
import { Sign } from './sign.tsx'

/** The narrowest that the shortest step is drawn. Beyond that the picture scrolls. */
const PIXELS_PER_UNIT = 6

type Point = (event: Event | undefined) => void
const pointing = (event: Event, point: Point) => ({
  onPointerEnter: () => point(event),
  onPointerLeave: () => point(undefined),
  onFocus: () => point(event),
  onBlur: () => point(undefined),
})

/** Executions as bars, in a lane for each worker. The line below explains what is pointed at, or else the latest event. */
export function Lanes({ events }: { events: Event[] }) {
  const [pointed, point] = useState<Event>()
  const { lanes, bars, marks, units, from, to, isCut } = layOut(events, Date.now())
  const told = pointed ?? events.findLast(({ kind }) => kind !== 'egress')
  if (!told || from === undefined) return null

  return (
    <figure class="card lanes" aria-label="Executions">
      <header>
        <h2>Executions</h2>
        <ul class="legend">
          {(['running', 'saving', 'refusal', 'repair'] as const).map((kind) => (
            <li key={kind}>
              <Sign kind={kind} />
              {{ running: 'Serving', saving: 'In transit', refusal: 'Refusal', repair: 'Repair' }[kind]}
            </li>
          ))}
        </ul>
      </header>
      <div class="chart">
        <ul class="names">
          {lanes.map((lane) => (
            <li key={lane}>{lane === NO_WORKER ? 'paused' : lane}</li>
          ))}
        </ul>
        <div class="scroller">
          <div style={{ minWidth: `${units * PIXELS_PER_UNIT}px` }}>
            <div class="tracks" style={{ '--lanes': lanes.length }}>
              {marks.map(({ refusal, ...repair }, index) => refusal && <Hop key={index} from={refusal} to={repair} />)}
              {bars.map((bar, index) => (
                <BarView key={index} bar={bar} point={point} />
              ))}
              {marks.map((mark, index) => (
                <MarkView key={index} mark={mark} point={point} />
              ))}
            </div>
            <p class="axis">
              <span>{isCut ? `… ${clockTime(from)}` : clockTime(from)}</span>
              <span class="wide">long waits are drawn shorter</span>
              <span>{to ? clockTime(to) : 'now'}</span>
            </p>
          </div>
        </div>
      </div>
      <figcaption>
        <Sign kind={told.kind} />
        <time class="mono faint">{clockTime(told.at)}</time>
        <span>{explain(told)}</span>
      </figcaption>
    </figure>
  )
}

function BarView({ bar: { event, lane, left, right, clearFrom, ms }, point }: { bar: Bar; point: Point }) {
  const lasted = duration(ms ?? Date.now() - Date.parse(event.at))
  const label = { running: `Execution ${event.generation}`, paused: 'Paused' }[event.kind as string]
  return (
    <div
      class={`bar ${event.kind}`}
      style={{ '--lane': lane, left: `${left}%`, width: `${right - left}%` }}
      role="img"
      aria-label={`${explain(event)} For ${lasted}.`}
      {...pointing(event, point)}
    >
      {label && (
        <p class="label" style={{ marginLeft: `${(100 * (clearFrom - left)) / (right - left)}%` }}>
          <strong>{label}</strong>
          <span>{lasted}</span>
        </p>
      )}
    </div>
  )
}

const MarkView = ({ mark: { event, lane, at }, point }: { mark: Mark; point: Point }) => (
  <button
    type="button"
    class="mark"
    style={{ '--lane': lane, left: `${at}%` }}
    aria-label={explain(event)}
    {...pointing(event, point)}
  >
    <Sign kind={event.kind} />
  </button>
)

/** The way that a request took from its refusal to its repair. */
const Hop = ({ from, to }: { from: Mark; to: Mark }) => (
  <span
    class={`hop ${to.lane < from.lane ? 'up' : 'down'}`}
    style={{
      '--lane': Math.min(from.lane, to.lane),
      '--span': Math.abs(to.lane - from.lane),
      left: `${from.at}%`,
      width: `${to.at - from.at}%`,
    }}
  />
)
