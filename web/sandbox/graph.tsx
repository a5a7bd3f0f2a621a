import type { TargetedEvent } from 'preact'
import { useState } from 'preact/hooks'
import { MINUTE } from '../../src/common/limits.ts'
import { clockTime } from '../format.ts'

const HALVINGS_AT_MOST = 4

type Point = { at: number; value: number }

interface Props {
  name: string
  /** In order of time, and at least one. */
  points: Point[]
  limit: number
  /** The limit, in words. */
  of: string
  format(value: number): string
}

/** An area graph from zero, drawn in percentages so that it fits any width. */
export function Graph({ name, points, limit, of, format }: Props) {
  const [pointed, setPointed] = useState<Point>()
  const [first, last] = [points[0], points.at(-1)] as [Point, Point]
  const span = Math.max(last.at - first.at, MINUTE)
  const peak = Math.max(...points.map(({ value }) => value))
  // The scale is the limit, halved while the peak still fits with room to spare.
  const halvings = Math.floor(Math.log2(limit / (1.1 * peak)))
  const top = Math.max(peak, limit / 2 ** Math.min(Math.max(halvings, 0), HALVINGS_AT_MOST))
  const x = ({ at }: Point) => 100 - (100 * (last.at - at)) / span
  const y = ({ value }: Point) => 100 - (100 * value) / top
  const line = points.map((point) => `${x(point)},${y(point)}`).join(' ')
  const shown = pointed ?? last

  function point({ currentTarget, clientX }: TargetedEvent<HTMLElement, PointerEvent>): void {
    const { left, width } = currentTarget.getBoundingClientRect()
    const distance = (point: Point) => Math.abs(x(point) - (100 * (clientX - left)) / width)
    setPointed(points.reduce((nearest, point) => (distance(point) < distance(nearest) ? point : nearest)))
  }

  return (
    <figure class="card graph" aria-label={name}>
      <figcaption>
        <h2>{name}</h2>
        <strong>{format(shown.value)}</strong>
        <span class="faint">of {of}</span>
        <span class="spacer" />
        <span class="faint">{pointed ? `at ${clockTime(pointed.at)}` : `peak ${format(peak)}`}</span>
      </figcaption>
      <div class="plot" onPointerMove={point} onPointerLeave={() => setPointed(undefined)}>
        <svg viewBox="0 0 100 100" preserveAspectRatio="none" aria-hidden="true">
          <path class="grid" d="M0 0H100M0 50H100M0 100H100" />
          <polygon points={`${x(first)},100 ${line} 100,100`} />
          <polyline points={line} />
        </svg>
        <span class="top-value">{format(top)}</span>
        <span class="point" style={{ left: `${x(shown)}%`, top: `${y(shown)}%` }} />
      </div>
      <p class="axis">
        <span>{clockTime(last.at - span)}</span>
        <span>{clockTime(last.at)}</span>
      </p>
    </figure>
  )
}
