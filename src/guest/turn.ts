/**
 * Counts the turns of the agent's loop, and is undefined in other programs. A turn's requests all came before any of
 * them was answered, so they can share one look at a file.
 */
export const turn: { number?: number } = {}
