import { until } from '../../support/until.ts'
import { environment, folder } from './fixture.ts'

/** A line of bash on a real terminal of this machine. Afterwards it shows the exit code, and whether the modes are as they were. */
export function onTerminal(line: string) {
  let unread = ''
  const script = `trap : INT; before=$(stty -g); ${line}; code=$?; [ "$before" = "$(stty -g)" ] && echo "ended $code, restored"`
  const data = (_: unknown, bytes: Uint8Array) => {
    unread += Buffer.from(bytes)
  }
  const terminal = new Bun.Terminal({ cols: 100, rows: 30, data })
  const child = Bun.spawn(['setsid', '--wait', '--ctty', 'bash', '-c', script], {
    cwd: folder,
    env: environment(),
    terminal,
  })
  return {
    type: (keys: string) => terminal.write(keys),
    resize: (cols: number, rows: number) => terminal.resize(cols, rows),
    /** Waits for the pattern, and returns all that was shown up to its end. */
    async shows(pattern: RegExp): Promise<string> {
      const match = await until(() => pattern.exec(unread)).catch(() => {
        throw new Error(`the terminal never showed ${pattern}: ${JSON.stringify(unread.slice(-2000))}`)
      })
      const shown = unread.slice(0, match.index + match[0].length)
      unread = unread.slice(shown.length)
      return shown
    },
    async [Symbol.asyncDispose]() {
      terminal.close()
      await child.exited
    },
  }
}
