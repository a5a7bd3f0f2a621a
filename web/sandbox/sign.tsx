import type { Event } from '../../src/edge/berth/shapes.ts'

const [CROSS, TICK, BANG] = ['M5.5 5.5l5 5M10.5 5.5l-5 5', 'M4.8 8.3 7 10.5l4.2-4.8', 'M8 4.5v4M8 11.3v.2']
const glyphs: Partial<Record<Event['kind'], string>> = {
  refusal: CROSS,
  repair: TICK,
  lost: BANG,
  out_of_memory: BANG,
  start_failed: BANG,
  ended: 'M5 8h6',
}

/** The mark of a kind of event, the same in the picture and in the list. */
export const Sign = ({ kind }: { kind: Event['kind'] }) => (
  <svg class={`sign ${kind}`} viewBox="0 0 16 16" aria-hidden="true">
    <circle cx="8" cy="8" r={glyphs[kind] ? 8 : 4.5} />
    <path d={glyphs[kind]} />
  </svg>
)
