import { closeSync, openSync } from 'node:fs'
import { check, libc } from './libc.ts'

// What a restored kernel has stale, or in common with its clones.

const CLOCK_REALTIME = 0
const RNDADDENTROPY = 0x4008_5203
const RNDRESEEDCRNG = 0x5207

export function setWallClock(ms: number): void {
  const time = BigInt64Array.of(BigInt(Math.floor(ms / 1000)), BigInt(Math.floor((ms % 1000) * 1e6)))
  check(libc.clock_settime(CLOCK_REALTIME, time), 'set the clock')
}

/** From the moment this returns, all that the kernel draws depends on the seed. */
export function reseedKernel(seed: Buffer): void {
  const entropy = Buffer.concat([Buffer.from(Int32Array.of(seed.length * 8, seed.length).buffer), seed])
  const fd = openSync('/dev/urandom', 'r')
  try {
    check(libc.ioctl(fd, RNDADDENTROPY, entropy), 'add entropy')
    check(libc.ioctl(fd, RNDRESEEDCRNG, null), 'reseed')
  } finally {
    closeSync(fd)
  }
}
