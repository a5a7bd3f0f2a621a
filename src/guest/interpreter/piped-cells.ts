import type { Readable } from 'node:stream'
import { limits } from '../../common/limits.ts'
import { type Emit, type KernelProcess, printed } from './kernel.ts'

// A kernel that is not Jupyter's reads cells from its input, and its output is theirs. It ends a cell by writing a
// line to both of its outputs: the mark, the cell's number, a space and the outcome.

/** No text that is printed by chance has it, and none is held back for starting like it. */
export const END_MARK = '\x1eberth:end-of-cell\x1f'

/** Takes text in pieces of any size. An outcome over the limit is reported as undefined. */
export function markParser(onText: (text: string) => void, onEnd: (cell: number, outcome?: string) => void) {
  let held = ''
  let line: string | undefined
  return (piece: string): void => {
    for (let text = held + piece; ; ) {
      held = ''
      if (line !== undefined) {
        const end = text.indexOf('\n')
        if (line.length <= limits.codeOutput) line += end < 0 ? text : text.slice(0, end)
        if (end < 0) return
        const outcome = line.length <= limits.codeOutput ? line.slice(line.indexOf(' ') + 1) : undefined
        onEnd(Number.parseInt(line, 10), outcome)
        ;[line, text] = [undefined, text.slice(end + 1)]
      }
      const mark = text.indexOf(END_MARK)
      const last = text.lastIndexOf(END_MARK.charAt(0))
      const upTo = mark >= 0 ? mark : last >= 0 && END_MARK.startsWith(text.slice(last)) ? last : text.length
      if (upTo > 0) onText(text.slice(0, upTo))
      if (mark < 0) {
        held = text.slice(upTo)
        return
      }
      ;[line, text] = ['', text.slice(mark + END_MARK.length)]
    }
  }
}

/** Gives a function that sends a cell, passes on what is printed until it ends, and gives its outcome. */
export function pipedCells({ child }: KernelProcess) {
  const streams = ['stdout', 'stderr'] as const
  let count = 0
  let current: { emit: Emit; open: Set<Readable>; outcome?: string; finish(outcome?: string): void } | undefined
  for (const name of streams) {
    const stream = child[name].setEncoding('utf8')
    const onText = (text: string) => current?.open.has(stream) && current.emit(printed(name, text))
    const onEnd = (cell: number, outcome?: string) => {
      if (cell !== count || !current?.open.delete(stream)) return
      if (name === 'stdout') current.outcome = outcome
      if (current.open.size > 0) return
      current.finish(current.outcome)
      current = undefined
    }
    stream.on('data', markParser(onText, onEnd))
  }
  return (input: (cell: number) => string, emit: Emit) =>
    new Promise<string | undefined>((finish) => {
      current = { emit, finish, open: new Set(streams.map((name) => child[name])) }
      child.stdin.write(`${input(++count)}\n`)
    })
}
