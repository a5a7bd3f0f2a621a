import type { Event } from '../edge/berth/shapes.ts'

type Refusal = Extract<Event, { kind: 'refusal' }>
type Change = Exclude<Event, { count: number }>
type Place = { generation: number; activation: number; worker: string }

/** Each completes "Worker w1 refused a request for execution 1, because ...". */
const causes: Record<Refusal['reason'], string> = {
  no_record: 'it does not hold that execution',
  generation: 'it holds another execution of this sandbox',
  worker: 'the request was signed for another worker',
  boot: 'the worker has restarted since the request was signed',
  substrate: 'the request was signed for another kind of host',
  pod: 'the request was signed for another pod',
  activation: 'the execution has been closed and opened again since the request was signed',
  fenced: 'that execution was fenced off for a move, a pause or a snapshot',
  sandbox: 'the path led to another sandbox',
  malformed: 'its capability could not be read',
  unknown_key: 'its capability was signed with a key that the worker does not know',
  signature: "its capability's signature was wrong",
  expired: 'its capability had expired',
  presenter: 'its capability was issued to another edge',
  purpose: 'its capability was for another kind of operation',
  access: 'its capability allowed only reading',
  port: 'its capability was for another port',
  protocol: 'its capability was for another protocol',
  bridge: 'the bridge to the guest failed verification',
}

const where = ({ generation, worker }: Place) => `execution ${generation} on ${worker}`

function change(event: Change): string {
  const { generation, worker, reason } = event
  const [because, aside] = reason ? [`: ${reason}`, ` (${reason})`] : ['', '']
  switch (event.kind) {
    case 'starting':
      return `Starting ${where(event)}, closed to requests${aside}`
    case 'activating':
      return `Verifying ${where(event)} before it is opened${event.activation > 1 ? ' again' : ''}${aside}`
    case 'running':
      return `Execution ${generation} is serving on ${worker}${aside}`
    case 'saving':
      return `Fencing off and saving ${where(event)}${aside}`
    case 'paused':
      return `Paused, with its state in a snapshot${aside}`
    case 'lost':
      return `Lost ${where(event)}, and can go back to a snapshot${aside}`
    case 'ended':
      return `Ended${because}`
  }
}

function refusal({ worker, generation, verdict, reason }: Refusal): string {
  const [verb, outcome] =
    verdict === 'Deny' ? ['denied', 'the request failed'] : ['refused', 'the edge looked for a newer route']
  return `Worker ${worker} ${verb} a request for execution ${generation}, because ${causes[reason]}, so ${outcome}`
}

function repair(from: Place, to: Place): string {
  return from.generation === to.generation
    ? `Repaired the route: a refused request went on to ${where(to)}, once that was open again`
    : `Repaired the route: a request that was refused at ${where(from)} went on to ${where(to)}`
}

function egress({ verdict, target, reason }: Extract<Event, { kind: 'egress' }>): string {
  const did = { allowed: 'Allowed traffic to', denied: 'Blocked traffic to', injected: 'Added credentials for' }
  return `${did[verdict]} ${target}${reason ? `: ${reason}` : ''}`
}

function clause(event: Event): string {
  switch (event.kind) {
    case 'refusal':
      return refusal(event)
    case 'repair':
      return repair(event.from, event.to)
    case 'egress':
      return egress(event)
    case 'out_of_memory':
      return `Ran out of memory: ${event.message}`
    case 'start_failed':
      return `Booted from its disk, and did not become ready: ${event.message}`
    default:
      return change(event)
  }
}

/** A timeline's event as one sentence. It can quote names that the sandbox chose, so show it only as text. */
export function explain(event: Event): string {
  const count = 'count' in event ? Number(event.count) : 1
  return `${clause(event)}${count > 1 ? ` (${count} times)` : ''}.`
}
