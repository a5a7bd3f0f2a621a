import { canInstall, checkBuildTools, checkMachine } from './setup/requirements.ts'
import { say } from './shared.ts'

/** Says what this machine lacks. Fails only for what `berth up` cannot install by itself. */
export async function doctor(): Promise<void> {
  for (const finding of [...(await checkMachine()), ...checkBuildTools()]) {
    const { need, problem } = finding
    if (!problem) say(`ok       ${need}`)
    else if (canInstall(finding)) say(`to do    ${need}: berth up will install the package ${finding.package}`)
    else {
      say(`MISSING  ${need}: ${problem}`)
      process.exitCode = 1
    }
  }
}
