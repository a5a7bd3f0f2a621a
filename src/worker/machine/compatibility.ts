import { readFileSync } from 'node:fs'
import type { Runtime } from '../../runtimes/runtime.ts'
import type { Pins } from '../../storage/manifest.ts'
import type { Needs } from '../../wire/cluster-calls.ts'

/** The flags that programs use. The rest come and go with the kernel and microcode, and would strand snapshots. */
const INSTRUCTIONS = /^(s?sse|avx|amx|fma|f16c|bmi|v?aes|v?pclmul|sha_ni|popcnt|movbe|adx|rdrand|rdseed|xsave|gfni|abm)/
const MODEL = 'model '

let features: string[] | undefined

/** This machine's instructions, and its CPU's model as one more. */
export function cpuFeatures(): string[] {
  if (features) return features
  const info = readFileSync('/proc/cpuinfo', 'latin1')
  const field = (name: string) => new RegExp(`^${name}\\s*: (.*)$`, 'm').exec(info)?.[1] ?? ''
  const model = MODEL + ['vendor_id', 'cpu family', 'model'].map(field).join('-')
  features = [
    ...field('flags')
      .split(' ')
      .filter((flag) => INSTRUCTIONS.test(flag)),
    model,
  ]
  return features
}

/** What a new guest is made of. A kernel of its own ties it to the CPU's very model. */
export const pinsFor = (runtime: Runtime, builds: { runtime: string; agent: string }, image: string): Pins => ({
  image,
  agent: builds.agent,
  runtime: { name: runtime.name, build: builds.runtime },
  cpuFeatures: cpuFeatures().filter((feature) => runtime.dial || !feature.startsWith(MODEL)),
})

export const needsOf = ({ runtime, cpuFeatures }: Pins): Needs => ({ runtime: runtime.name, cpuFeatures })
