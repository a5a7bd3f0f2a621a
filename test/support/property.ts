import fc from 'fast-check'

/** Every run tries the same cases, unless BERTH_SEED asks for others. */
const seed = Number(process.env.BERTH_SEED ?? 20_240_729)

export const holds = <Inputs>(property: fc.IRawProperty<Inputs>, numRuns = 500) =>
  fc.assert(property, { seed, numRuns })
