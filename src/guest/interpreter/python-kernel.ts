import { chownSync, mkdtempSync, rmSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { setTimeout as sleep } from 'node:timers/promises'
import { KiB, limits } from '../../common/limits.ts'
import { findUser } from '../users.ts'
import { JupyterSession } from './jupyter.ts'
import { type Kernel, KernelProcess, type RunCell, type Surroundings } from './kernel.ts'
import charts from './python/berth_charts.py' with { type: 'text' }
import launcher from './python/berth_kernel.py' with { type: 'text' }
import results from './python/berth_results.py' with { type: 'text' }
import { dialZmtp, type Message } from './zmtp.ts'

/** Over `ipc`, a port's number is only the end of a socket's name. */
const PORTS = { shell_port: 1, iopub_port: 2, stdin_port: 3, control_port: 4, hb_port: 5 }
const DIAL_AGAIN_MS = 25

/** Only the kernel's user can enter its folder, so messages need no signature. */
function prepareFolder(): string {
  const folder = mkdtempSync('/run/berth-kernel-')
  const files = {
    'berth_kernel.py': launcher,
    'berth_results.py': results,
    'berth_charts.py': charts,
    'connection.json': JSON.stringify({ transport: 'ipc', ip: join(folder, 'socket'), key: '', ...PORTS }),
  }
  for (const [name, text] of Object.entries(files)) writeFileSync(join(folder, name), text)
  const { uid, gid } = findUser()
  for (const name of [...Object.keys(files), '.']) chownSync(join(folder, name), uid, gid)
  return folder
}

/** An ipykernel. */
export function pythonKernel(surroundings: Surroundings): Kernel {
  const folder = prepareFolder()
  const command = ['/usr/bin/python3', join(folder, 'berth_kernel.py'), '-f', join(folder, 'connection.json')]
  const process = new KernelProcess(command, surroundings)
  process.child.stdin.end()
  process.child.stdout.resume()
  process.child.stderr.on('data', (bytes) => (process.lastWords = (process.lastWords + bytes).slice(-2 * KiB)))
  void process.ended.then(() => rmSync(folder, { recursive: true, force: true }))

  async function dial(port: number, type: 'DEALER' | 'SUB', onMessage: (message: Message) => void) {
    for (; ; await sleep(DIAL_AGAIN_MS)) {
      try {
        return await dialZmtp(join(folder, `socket-${port}`), type, { limit: limits.codeOutput, onMessage })
      } catch (error) {
        if (process.hasEnded) throw error
      }
    }
  }

  async function connect(): Promise<RunCell> {
    // A reply says nothing that is not also published.
    const session = new JupyterSession(await dial(PORTS.shell_port, 'DEALER', () => {}))
    await dial(PORTS.iopub_port, 'SUB', (message) => session.receive(message))
    await session.welcomed
    await session.request('kernel_info_request', {}, {}, () => {})
    process.lastWords = ''
    process.child.stderr.removeAllListeners('data').resume()
    return ({ code, ...berth }, emit) =>
      session.request('execute_request', { code, allow_stdin: false, stop_on_error: false }, { berth }, emit)
  }

  return { process, ready: connect() }
}
