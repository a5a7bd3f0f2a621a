import type { Clock } from '../common/clock.ts'
import { libc } from './libc.ts'

const CLOCK_BOOTTIME = 7
const timespec = new Uint32Array(4)

export const systemClock: Clock = {
  now: Date.now,
  uptime() {
    libc.clock_gettime(CLOCK_BOOTTIME, timespec)
    return (timespec[0] as number) * 1000 + (timespec[2] as number) / 1e6
  },
  after(ms, run) {
    const timer = setTimeout(run, ms)
    return () => clearTimeout(timer)
  },
}
