import { spawn } from 'node:child_process'
import { once } from 'node:events'
import { createInterface } from 'node:readline'

const KEPT_LINES = 15

/** Runs a tool to its end, showing each line to `onLine`. A failure quotes the last lines that it printed. */
export async function run([command = '', ...args]: string[], onLine?: (line: string) => void): Promise<string[]> {
  const env = {
    ...process.env,
    PATH: `${process.env.PATH}:/usr/sbin:/sbin`,
    DEBIAN_FRONTEND: 'noninteractive',
    LC_ALL: 'C',
  }
  const child = spawn(command, args, { stdio: ['ignore', 'pipe', 'pipe'], env })
  const lines: string[] = []
  for (const input of [child.stdout, child.stderr]) {
    createInterface({ input }).on('line', (line) => {
      if (lines.push(line) > KEPT_LINES) lines.shift()
      onLine?.(line)
    })
  }
  const [code] = await once(child, 'close')
  if (code !== 0) throw new Error(`${command} failed:\n${lines.join('\n')}`)
  return lines
}
