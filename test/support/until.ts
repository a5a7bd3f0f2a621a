/** An emulated machine is that much slower. */
export const SLOWNESS = process.env.BERTH_EMULATED ? 20 : 1

/** Polls until `look` gives something truthy, and returns that. The deadline only keeps a failure from hanging. */
export async function until<T>(look: () => T | Promise<T>, { ms = 60_000 } = {}): Promise<NonNullable<T>> {
  for (const deadline = Date.now() + ms * SLOWNESS; ; await Bun.sleep(20 * SLOWNESS)) {
    const found = await look()
    if (found) return found
    if (Date.now() > deadline) throw new Error(`gave up after ${ms} ms waiting for ${look}`)
  }
}
