import { existsSync, statSync } from 'node:fs'
import { chmod, chown, link, rename, rm, truncate, writeFile } from 'node:fs/promises'
import { join } from 'node:path'
import { setTimeout as sleep } from 'node:timers/promises'
import { BerthError, hasCode, messageOf } from '../../common/errors.ts'
import { MiB, SECOND } from '../../common/limits.ts'
import { run } from '../../common/run.ts'
import { identify } from '../../linux/process-identity.ts'
import { share } from '../../storage/artifacts.ts'
import { GATEWAY_LINK, GUEST_MAC } from '../../wire/egress.ts'
import type { GuestSpec, Runtime, Started } from '../runtime.ts'
import { callApi } from './api.ts'
import { bootArguments } from './guest-init.ts'
import { Jail, jailed } from './jail.ts'
import { dialAgent, VSOCK_DEVICE } from './vsock.ts'

export const AGENT_IMAGE = 'agent.erofs'
const MOST_CPUS = 32
const JAIL_DEADLINE = 20 * SECOND
/** In a site's folder: the memory as of the last checkpoint, and a mark that the dirty pages have ever been taken. */
const LATEST = 'memory.latest'
const CHECKPOINTED = 'checkpointed'

const copySparse = (from: string, to: string) => run(['cp', '--sparse=always', '--reflink=auto', '--', from, to])

/** No journal, as the disk never outlives its guest's memory. Nothing is written that need not be. */
async function formatDisk(path: string, mebibytes: number): Promise<void> {
  await writeFile(path, '', { mode: 0o600 })
  await truncate(path, mebibytes * MiB)
  const layout = ['-b', '4096', '-i', '16384', '-I', '256', '-m', '0', '-O', '^has_journal,^resize_inode']
  await run(['mkfs.ext4', '-q', '-F', ...layout, '-E', 'lazy_itable_init=1,nodiscard', path])
}

async function launch(spec: GuestSpec, jail: Jail): Promise<Started> {
  const { pid, ended } = await jail.launch(spec)
  const deadline = performance.now() + JAIL_DEADLINE
  for (let isOver = false; !isOver && performance.now() < deadline; ) {
    const process = existsSync(jail.pathOf('api')) && identify(pid)
    const guest = process && { ...spec, process }
    const refused = (error: unknown) => (hasCode(error, 'ECONNREFUSED') ? undefined : Promise.reject(error))
    if (guest && (await callApi(guest, 'GET /').catch(refused))) return guest
    isOver = await Promise.race([ended.then(() => true), sleep(1, false)])
  }
  throw new BerthError('unavailable', `Firecracker did not start: ${jail.lastWords() ?? 'it said nothing'}`)
}

async function boot(guest: Started, jail: Jail, { build, resources }: GuestSpec): Promise<void> {
  for (const name of ['kernel', 'initramfs'] as const) await share(join(build, jailed[name]), jail.pathOf(name))
  const machine = { vcpu_count: Math.min(resources.cpus, MOST_CPUS), mem_size_mib: resources.memoryMiB }
  await callApi(guest, 'PUT /machine-config', { ...machine, track_dirty_pages: true })
  const source = { kernel_image_path: jailed.kernel, initrd_path: jailed.initramfs }
  await callApi(guest, 'PUT /boot-source', { ...source, boot_args: bootArguments(resources.memoryMiB) })
  for (const name of ['image', 'agent', 'disk'] as const) {
    const drive = { drive_id: name, path_on_host: jailed[name], is_root_device: false, is_read_only: name !== 'disk' }
    await callApi(guest, `PUT /drives/${name}`, drive)
  }
  const network = { iface_id: 'eth0', host_dev_name: GATEWAY_LINK, guest_mac: GUEST_MAC }
  await callApi(guest, 'PUT /network-interfaces/eth0', network)
  await callApi(guest, 'PUT /vsock', VSOCK_DEVICE)
  await jail.seal()
  await callApi(guest, 'PUT /actions', { action_type: 'InstanceStart' })
}

/** The memory file is mapped, not read: pages come in as they are touched, and are shared until they are written. */
async function restore(guest: Started, jail: Jail, folder: string): Promise<void> {
  for (const name of ['state', 'memory'] as const) {
    await link(join(folder, name), jail.pathOf(name))
    // A shared file must not stay the property of the machine that wrote it, whose uid will be used again.
    await chown(jail.pathOf(name), 0, 0)
    await chmod(jail.pathOf(name), 0o444)
  }
  const memory = { backend_type: 'File', backend_path: jailed.memory }
  const request = { snapshot_path: jailed.state, mem_backend: memory, track_dirty_pages: true }
  await callApi(guest, 'PUT /snapshot/load', request).catch((error) => {
    throw new BerthError('snapshot_unusable', `this worker cannot restore the snapshot: ${messageOf(error)}`)
  })
  await jail.seal()
}

/**
 * Readies the file that Firecracker writes memory into, and says how much it must write. The pages dirtied since the
 * last time go over a copy of the memory as it was then. After a failure, that is in doubt, and all is written.
 */
async function prepareMemory({ folder }: Started, jail: Jail): Promise<'Diff' | 'Full'> {
  const next = jail.pathOf('nextMemory')
  await rm(next, { force: true })
  if (existsSync(join(folder, LATEST))) await rename(join(folder, LATEST), next)
  else if (existsSync(join(folder, CHECKPOINTED))) return 'Full'
  else if (existsSync(jail.pathOf('memory'))) await copySparse(jail.pathOf('memory'), next)
  await writeFile(join(folder, CHECKPOINTED), '')
  return 'Diff'
}

export const firecracker: Runtime = {
  name: 'firecracker',

  async start(spec) {
    const jail = new Jail(spec)
    const guest = await launch(spec, jail)
    await share(spec.imageFile, jail.pathOf('image'))
    await share(join(spec.agentFolder, AGENT_IMAGE), jail.pathOf('agent'))
    const [from, disk] = [spec.restore, jail.pathOf('disk')]
    if (from) await (from.isShared ? copySparse : rename)(join(from.folder, 'disk'), disk)
    else await formatDisk(disk, spec.resources.diskMiB)
    await jail.grant('disk', guest.process.pid)
    await (from ? restore(guest, jail, from.folder) : boot(guest, jail, spec))
    return guest.process.pid
  },

  dial: dialAgent,

  /** The machine stays paused, so its disk is as of the same instant and needs no copy. */
  async checkpoint(guest, into) {
    const jail = new Jail(guest)
    // Any call waits for a snapshot that an earlier worker left under way.
    await callApi(guest, 'GET /')
    const snapshot_type = await prepareMemory(guest, jail)
    for (const name of ['nextState', 'nextMemory'] as const) await jail.grant(name, guest.process.pid)
    const files = { snapshot_path: jailed.nextState, mem_file_path: jailed.nextMemory }
    // As late as can be: 1.16.1 hangs VSOCK if it is resumed with no snapshot tried since the pause.
    await callApi(guest, 'PATCH /vm', { state: 'Paused' })
    await callApi(guest, 'PUT /snapshot/create', { snapshot_type, ...files })
    await rename(jail.pathOf('nextState'), join(into, 'state'))
    await link(jail.pathOf('nextMemory'), join(into, 'memory'))
    await rename(jail.pathOf('nextMemory'), join(guest.folder, LATEST))
    await link(jail.pathOf('disk'), join(into, 'disk'))
    return {}
  },

  lastWords: (site) => new Jail(site).lastWords(),

  diskUsed: (site) => statSync(new Jail(site).pathOf('disk')).blocks * 512,
}
