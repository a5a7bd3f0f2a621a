export const say = (line: string) => console.log(line)

export const STOP_SIGNALS = ['SIGINT', 'SIGTERM', 'SIGHUP'] as const

/** Later signals are absorbed: npm forwards the Ctrl-C that the terminal has already sent. */
export const stopSignal = () =>
  new Promise<void>((resolve) => {
    for (const name of STOP_SIGNALS) process.on(name, () => resolve())
  })
