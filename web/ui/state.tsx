import type { Sandbox, Worker } from '../../src/edge/berth/shapes.ts'

type Name = Sandbox['state'] | Worker['state']

export const tones: Record<Name, 'good' | 'busy' | 'idle' | 'bad'> = {
  running: 'good',
  ready: 'good',
  starting: 'busy',
  activating: 'busy',
  saving: 'busy',
  draining: 'busy',
  paused: 'idle',
  ended: 'idle',
  lost: 'bad',
  unreachable: 'bad',
}

/** Between two states that last. */
export const isInTransit = (state: Sandbox['state']) => tones[state] === 'busy'

export const State = ({ name }: { name: Name }) => <span class={`state ${tones[name]}`}>{name}</span>
