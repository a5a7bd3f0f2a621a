import { limits, MiB } from '../../common/limits.ts'
import { Cgroup, type CgroupLocation, locateCgroup } from '../../linux/cgroup.ts'
import type { Resources } from '../../wire/cluster-calls.ts'

/** gVisor uses a few host tasks for each guest process. This is a backstop behind the guest's own limit. */
const HOST_TASKS = limits.processesPerUser * 16
const BRIDGE_TASKS = 256

/** A guest and its bridge share one CPU quota, so flooding the gateway gains nothing. Only the guest is frozen. */
export class SandboxCgroups {
  readonly guest: Cgroup
  readonly bridge: Cgroup

  /** `location` is the guest's. */
  constructor(location: CgroupLocation) {
    this.guest = new Cgroup(location)
    this.bridge = this.guest.parent().child('bridge')
  }

  static named(name: string): SandboxCgroups {
    return new SandboxCgroups(new Cgroup(locateCgroup(name)).child('guest').location)
  }

  create({ cpus, memoryMiB }: Resources): void {
    this.guest.parent().create({ cpus })
    this.guest.create({ cpus, memoryBytes: memoryMiB * MiB, tasks: HOST_TASKS }).spareFromKiller()
    this.bridge.create({ cpus, memoryBytes: limits.bridgeMemory, tasks: BRIDGE_TASKS })
  }

  /** A guest that yields gets a tenth of the usual share of a busy CPU. */
  setYielding(isYielding: boolean): void {
    this.guest.parent().setCpuShare(isYielding ? 0.1 : 1)
  }

  async destroy(): Promise<void> {
    await Promise.all([this.guest.destroy(), this.bridge.destroy()])
    await this.guest.parent().destroy()
  }
}
