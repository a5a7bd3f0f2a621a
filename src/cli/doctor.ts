import { report } from './output.ts'
import { assessFirecracker } from './setup/firecracker.ts'
import type { FirecrackerOptions } from './setup/firecracker-programs.ts'
import { canInstall, checkBuildTools, checkMachine, type Finding } from './setup/requirements.ts'

interface Verdict {
  need: string
  status: 'ok' | 'to do' | 'missing'
  detail?: string
}

function verdictOn(finding: Finding): Verdict {
  const { need, problem } = finding
  if (!problem) return { need, status: 'ok' }
  if (canInstall(finding))
    return { need, status: 'to do', detail: `berth up will install the package ${finding.package}` }
  return { need, status: 'missing', detail: problem }
}

async function runtimeVerdict(options: FirecrackerOptions): Promise<Verdict> {
  const verdict = (status: Verdict['status'], detail: string) => ({ need: 'runtime', status, detail })
  if (options.runtime === 'gvisor') return verdict('ok', 'gVisor, as asked')
  const assessed = await assessFirecracker(options)
  const problem = 'problem' in assessed ? assessed.problem : assessed.verdict?.problem
  if (problem && options.runtime) return verdict('missing', `Firecracker cannot run here: ${problem}`)
  if ('problem' in assessed || problem) return verdict('ok', `gVisor, as Firecracker cannot run here: ${problem}`)
  if (assessed.verdict) return verdict('ok', `Firecracker ${assessed.programs.version}, which has booted a guest here`)
  return verdict('to do', `berth up will try whether Firecracker ${assessed.programs.version} boots a guest here`)
}

const inWords = ({ need, status, detail }: Verdict) =>
  `${(status === 'missing' ? 'MISSING' : status).padEnd(9)}${need}${detail ? `: ${detail}` : ''}`.split('\n')

/** Says what this machine lacks. Fails only for what `berth up` cannot install by itself. */
export async function doctor(options: FirecrackerOptions & { json?: boolean }): Promise<void> {
  const verdicts = [...[...(await checkMachine()), ...checkBuildTools()].map(verdictOn), await runtimeVerdict(options)]
  await report(options, verdicts, ...verdicts.flatMap(inWords))
  if (verdicts.some(({ status }) => status === 'missing')) process.exitCode = 1
}
