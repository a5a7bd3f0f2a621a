import { useRef } from 'preact/hooks'
import type { E2bRoutes } from '../../src/client/e2b-routes.ts'
import { limits, SECOND } from '../../src/common/limits.ts'
import type { Sandbox } from '../../src/edge/berth/shapes.ts'
import { bytes, counted } from '../format.ts'
import { useLoad } from '../requests.ts'
import { useSession } from '../session.ts'
import { Loading, PollTrouble } from '../ui/notice.tsx'
import { Graph } from './graph.tsx'

type Sample = E2bRoutes['GET /sandboxes/{id}/metrics']['answer'][number]

const percent = (value: number) => `${value.toFixed(value < 10 ? 1 : 0)}%`

export function Usage({ sandbox: { id } }: { sandbox: Sandbox }) {
  const { client } = useSession()
  // A worker has only its own execution's samples. Keeping them here lets the graphs run on through a move.
  const kept = useRef<Sample[]>([])
  async function load(signal: AbortSignal): Promise<Sample[]> {
    const last = kept.current.at(-1)
    const fresh = await client.e2b('GET /sandboxes/{id}/metrics', { id, query: { start: last?.timestampUnix }, signal })
    const later = fresh.filter(({ timestamp }) => !last || timestamp > last.timestamp)
    kept.current = [...kept.current, ...later].slice(-limits.metricSamples)
    return kept.current
  }
  const { value: samples = [], error } = useLoad(load, [client, id], 2.5 * SECOND)
  const last = samples.at(-1)
  const series = (name: 'cpuUsedPct' | 'memUsed' | 'diskUsed') =>
    samples.map((sample) => ({ at: Date.parse(sample.timestamp), value: sample[name] }))

  return (
    <div class="graphs">
      <PollTrouble error={error} />
      {last ? (
        <>
          <Graph
            name="CPU"
            points={series('cpuUsedPct')}
            limit={100}
            of={counted(last.cpuCount, 'CPU')}
            format={percent}
          />
          <Graph
            name="Memory"
            points={series('memUsed')}
            limit={last.memTotal}
            of={bytes(last.memTotal)}
            format={bytes}
          />
          <Graph
            name="Disk"
            points={series('diskUsed')}
            limit={last.diskTotal}
            of={bytes(last.diskTotal)}
            format={bytes}
          />
        </>
      ) : (
        !error && <Loading />
      )}
    </div>
  )
}
