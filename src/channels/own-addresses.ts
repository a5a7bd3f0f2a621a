import { networkInterfaces } from 'node:os'

/** Those by which another machine could reach this one. They can change at any time. */
export const ownAddresses = (): string[] =>
  Object.values(networkInterfaces())
    .flat()
    .flatMap((entry) => (entry && !/^(127\.|::1$|fe80:)/.test(entry.address) ? entry.address : []))
