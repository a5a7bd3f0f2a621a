export const STOP_SIGNALS = ['SIGINT', 'SIGTERM', 'SIGHUP'] as const

let first: Promise<NodeJS.Signals> | undefined

/** Later signals are absorbed: npm forwards the Ctrl-C that the terminal has already sent. */
export function firstSignal(): Promise<NodeJS.Signals> {
  first ??= new Promise((resolve) => {
    for (const name of STOP_SIGNALS) process.on(name, () => resolve(name))
  })
  return first
}

export const stopSignal = () => firstSignal().then(() => {})
