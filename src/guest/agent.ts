import { BerthError } from '../common/errors.ts'
import { ignoreSignals, SIGCONT, SIGSTOP, signal } from '../linux/spawn.ts'
import { buildPaths, type MachineSettings } from '../wire/guest-layout.ts'
import { exportLayer } from './disk-layer.ts'
import { readFile } from './files/download.ts'
import { listDirectory, makeDirectory, move, remove, stat } from './files/tree.ts'
import { writeFiles } from './files/upload.ts'
import { createWatcher, drainWatcher, removeWatcher, watch } from './files/watchers.ts'
import * as loop from './loop.ts'
import { configureNetwork } from './network.ts'
import { underGvisor } from './platform/gvisor.ts'
import { inVirtualMachine } from './platform/virtual-machine.ts'
import { joinPort } from './ports.ts'
import { startReaping } from './processes/children.ts'
import { ProcessTable } from './processes/process-table.ts'
import { mountRoot } from './root.ts'
import { publishSelf } from './self.ts'
import { StreamTable } from './stream-table.ts'
import { serveSudo } from './sudo/server.ts'
import { loadTemplateDefaults } from './template-defaults.ts'
import { Transport } from './transport.ts'

const EVERY_OTHER_PROCESS = -1

/** The guest's init: it runs callers' operations, and never returns. */
export function runAgent(machine: MachineSettings | undefined): never {
  process.umask(0o022)
  // Linux shields init from these, and older gVisor does not.
  ignoreSignals('SIGHUP', 'SIGINT', 'SIGQUIT', 'SIGTERM', 'SIGUSR1', 'SIGUSR2')
  startReaping()
  const transport = new Transport()
  const processes = new ProcessTable()
  const platform = machine ? inVirtualMachine(transport, processes, machine) : underGvisor(transport)
  let layer: string | undefined
  let stoppedForExport = false
  const carryOn = () => {
    if (stoppedForExport) signal(EVERY_OTHER_PROCESS, SIGCONT)
    stoppedForExport = false
  }

  const streams: StreamTable = new StreamTable(transport, loop, {
    async boot(_, stream) {
      layer = await mountRoot(stream, platform.overlayOptions)
      loadTemplateDefaults()
      platform.booted()
      serveSudo()
    },
    assume(present) {
      const { history, env, keepStreams, caCertificate } = present
      platform.resume(present)
      configureNetwork(caCertificate)
      streams.assume(history, keepStreams)
      processes.environment = env
      publishSelf({ history, env })
      carryOn()
    },
    exportDisk({ hold }, stream) {
      if (!layer) throw new BerthError('wrong_state', 'the guest has not booted')
      stoppedForExport = true
      signal(EVERY_OTHER_PROCESS, SIGSTOP)
      return exportLayer(layer, stream).finally(hold ? undefined : carryOn)
    },
    exportImage: (_, stream) => readFile({ path: buildPaths.image, user: 'root' }, stream),
    rehearse({ caCertificate }, stream) {
      configureNetwork(caCertificate)
      publishSelf({ history: '', env: {} })
      return processes.start({ command: { cmd: '/bin/bash', args: ['-c', ':'], envs: {} }, stdin: false }, stream)
    },
    relieveMemory: ({ limitMiB }) => processes.killLargest(limitMiB),
    hold: () => platform.hold(),
    awaitMemoryKill: (_, stream) => platform.awaitMemoryKill(stream),

    ping() {},
    listProcesses: (_, stream) => processes.list(stream),
    startProcess: (request, stream) => processes.start(request, stream),
    attachProcess: ({ process }, stream) => processes.attach(process, stream),
    sendInput: ({ process }, stream) => processes.sendInput(process, stream),
    closeInput: ({ process }) => processes.alive(process).closeInput(),
    signalProcess: ({ process, signal }) => processes.signal(process, signal),
    resizeTerminal: ({ process, size }) => processes.alive(process).resize(size),

    readFile,
    writeFiles,
    stat,
    listDirectory,
    makeDirectory,
    move,
    remove,
    watch,
    createWatcher,
    drainWatcher,
    removeWatcher,
    joinPort,
  })

  transport.onFrame = (frame) => streams.receive(frame)
  transport.onReset = () => streams.detachAll()
  return loop.runLoop(platform.hostFd, () => transport.flush(), platform.lull)
}
