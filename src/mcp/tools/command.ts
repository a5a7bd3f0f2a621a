import { constants } from 'node:os'
import { z } from 'zod'
import { RemoteProcess } from '../../client/process.ts'
import { KiB, SECOND } from '../../common/limits.ts'
import type { ProcessExit } from '../../wire/guest-messages.ts'
import { newLogPath, Output, SHOWN } from '../output.ts'
import { effects, enter, sandboxId, text, timeoutSeconds, tool } from '../tool.ts'

const { SIGKILL } = constants.signals

/** One pipe keeps the two streams in the order in which they were written. */
const FOREGROUND = 'exec /bin/bash -l -c "$1" 2>&1'

/** A job has a process group of its own, and outlives this shell. A second shows most failures to start. */
const BACKGROUND = `set -m
(/bin/bash -l -c "$1"; echo "[It ended with exit code $?.]") >"$2" 2>&1 </dev/null &
set +m
echo "Started in the background. Its output goes to $2. To stop it, run: kill -- -$!"
sleep 1
head -c 4096 "$2"
exit 0`

function describe(exit: ProcessExit, seconds: number): string {
  if ('code' in exit) return `[Exit code ${exit.code}.]`
  if (exit.timedOut) return `[Killed after ${seconds} s. Raise timeout_seconds, or set background for a server.]`
  return `[Ended by signal ${exit.signal}${exit.cause ? `: ${exit.cause}` : ''}.]`
}

export const run_command = tool({
  title: 'Run a command',
  description:
    'Runs a bash command in a sandbox, and returns its stdout and stderr together, then its exit code. ' +
    'Each call is a new shell with no input: files last, but variables and cd do not. ' +
    `Output over ${SHOWN / KiB} KiB is cut in the middle and saved to a file.`,
  inputSchema: z.strictObject({
    sandbox: sandboxId,
    command: z.string().min(1),
    cwd: z.string().optional().describe("By default the template's working directory: /home/user in base."),
    timeout_seconds: timeoutSeconds,
    background: z
      .boolean()
      .default(false)
      .describe('For servers and long jobs: returns after a second, with a log file. It then has no timeout.'),
  }),
  annotations: effects.runsAnything,
  async run({ sandbox: id, command, cwd, timeout_seconds, background }, call) {
    const seconds = background ? timeoutSeconds.parse(undefined) : timeout_seconds
    const sandbox = await enter(call, id, seconds)
    call.signal.throwIfAborted()
    const output = new Output()
    const process = new RemoteProcess(
      call.client,
      id,
      {
        type: 'start',
        command: ['/bin/bash', '-c', background ? BACKGROUND : FOREGROUND, 'bash', command, newLogPath()],
        cwd,
        timeoutMs: seconds * SECOND,
      },
      (bytes) => output.add(bytes),
    )
    process.end()
    call.signal.addEventListener('abort', () => process.signal(SIGKILL))
    const exit = await process.exited
    call.signal.throwIfAborted()
    const isError = !('code' in exit) || exit.code !== 0
    const shown = await output.show(sandbox)
    const ending = isError || !background ? describe(exit, seconds) : ''
    return { content: [text(shown + (/(^|\n)$/.test(shown) ? '' : '\n') + ending)], isError }
  },
})
