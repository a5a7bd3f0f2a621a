import { SECOND } from '../../src/common/limits.ts'
import type { Event } from '../../src/edge/berth/shapes.ts'

// Where a timeline's events go in its picture. Positions are percentages of the width.

/** Stands in the list of workers for the time spent on none. No worker's name has a space. */
export const NO_WORKER = 'on no worker'
const DRAWN_AT_MOST = 120
/** What goes on now has room for its label from its first moment. */
const PRESENT_WIDTH = 4

export interface Bar {
  event: Exclude<Event, { count: number }>
  lane: number
  left: number
  right: number
  /** No mark lies on it beyond this. */
  clearFrom: number
  /** Undefined while it lasts. */
  ms?: number
}

export interface Mark {
  event: Event
  lane: number
  at: number
  /** What a repair mended. */
  refusal?: Mark
}

/** A move takes a moment and a run can take days. Both must show, so each gap is as wide as its logarithm. */
const widthOf = (ms: number) => 1.2 + 2.5 * Math.log2(1 + Math.max(ms, 0) / SECOND)

function lanesOf(events: Event[]): string[] {
  const workers = events.flatMap((event) =>
    'worker' in event ? event.worker : event.kind === 'repair' ? event.to.worker : [],
  )
  const sorted = [...new Set(workers)].sort(new Intl.Collator('en', { numeric: true }).compare)
  return events.some(({ kind }) => kind === 'paused') ? [...sorted, NO_WORKER] : sorted
}

function place(events: Event[], positions: number[], lanes: string[]) {
  const [bars, marks] = [[] as Bar[], [] as Mark[]]
  for (const [index, event] of events.entries()) {
    const [at, current] = [positions[index] as number, bars.at(-1)]
    const mark = (lane = current?.lane ?? 0, refusal?: Mark) => {
      marks.push({ event, at, lane, refusal })
      if (current?.lane === lane && current.ms === undefined) current.clearFrom = at
    }
    switch (event.kind) {
      case 'refusal':
        mark(lanes.indexOf(event.worker))
        break
      case 'repair': {
        const isCause = ({ event: earlier }: Mark) =>
          earlier.kind === 'refusal' && earlier.generation === event.from.generation
        mark(lanes.indexOf(event.to.worker), marks.findLast(isCause))
        break
      }
      case 'egress':
      case 'out_of_memory':
      case 'start_failed':
        mark()
        break
      default: {
        if (current && current.ms === undefined)
          Object.assign(current, { right: at, ms: Date.parse(event.at) - Date.parse(current.event.at) })
        const lane = lanes.indexOf(event.kind === 'paused' ? NO_WORKER : event.worker)
        if (event.kind === 'lost' || event.kind === 'ended') mark()
        else bars.push({ event, lane, left: at, right: 100, clearFrom: at })
      }
    }
  }
  return { bars, marks }
}

export function layOut(all: Event[], now: number) {
  const drawable = all.filter(({ kind }) => kind !== 'egress')
  const events = drawable.slice(-DRAWN_AT_MOST)
  const times = events.map(({ at }) => Date.parse(at))
  const to = events.some(({ kind }) => kind === 'ended') ? times.at(-1) : undefined
  const starts: number[] = []
  let units = 0
  for (const [index, time] of times.entries()) {
    starts.push(units)
    units += widthOf((times[index + 1] ?? to ?? now) - time)
  }
  if (to === undefined) units += PRESENT_WIDTH
  const [lanes, positions] = [lanesOf(events), starts.map((start) => (100 * start) / units)]
  return {
    lanes,
    ...place(events, positions, lanes),
    units,
    from: times[0],
    to,
    isCut: drawable.length > events.length,
  }
}
