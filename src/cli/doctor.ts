import { assessFirecracker, type FirecrackerOptions } from './setup/firecracker.ts'
import { canInstall, checkBuildTools, checkMachine } from './setup/requirements.ts'
import { say } from './shared.ts'

/** Says what this machine lacks. Fails only for what `berth up` cannot install by itself. */
export async function doctor(options: FirecrackerOptions): Promise<void> {
  for (const finding of [...(await checkMachine()), ...checkBuildTools()]) {
    const { need, problem } = finding
    if (!problem) say(`ok       ${need}`)
    else if (canInstall(finding)) say(`to do    ${need}: berth up will install the package ${finding.package}`)
    else {
      say(`MISSING  ${need}: ${problem}`)
      process.exitCode = 1
    }
  }
  await tellRuntime(options)
}

async function tellRuntime(options: FirecrackerOptions): Promise<void> {
  if (options.runtime === 'gvisor') return say('ok       runtime: gVisor, as asked')
  const assessed = await assessFirecracker(options)
  const problem = 'problem' in assessed ? assessed.problem : assessed.verdict?.problem
  if (problem && options.runtime) {
    say(`MISSING  runtime: Firecracker cannot run here: ${problem}`)
    process.exitCode = 1
  } else if ('problem' in assessed || problem)
    say(`ok       runtime: gVisor, as Firecracker cannot run here: ${problem}`)
  else if (assessed.verdict)
    say(`ok       runtime: Firecracker ${assessed.programs.version}, which has booted a guest here`)
  else say(`to do    runtime: berth up will try whether Firecracker ${assessed.programs.version} boots a guest here`)
}
