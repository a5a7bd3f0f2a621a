export const say = (line: string) => console.log(line)

/** Later signals are absorbed: npm forwards the Ctrl-C that the terminal has already sent. */
export const stopSignal = () =>
  new Promise<void>((resolve) => {
    for (const name of ['SIGINT', 'SIGTERM', 'SIGHUP']) process.on(name, () => resolve())
  })
