import { expect, test } from 'bun:test'
import { readFileSync } from 'node:fs'
import { join } from 'node:path'
import { folder, output, sandbox, server } from './fixture.ts'
import { onTerminal } from './pty.ts'

const PROMPT = /@berth\S*[$#] /
const SHOW_CURSOR = '\x1b[?25h'

export function terminals() {
  test('`shell` passes keys and sizes on, stays open through a move, and restores the terminal', async () => {
    await using terminal = onTerminal('berth shell $id')
    await terminal.shows(PROMPT)
    terminal.type('kept=$((6 * 7)); stty size; sh -c "echo sleeping $kept; exec sleep 999"\r')
    await terminal.shows(/30 100\r\nsleeping 42/)
    terminal.type('\x03')
    await terminal.shows(PROMPT)

    await server.move(sandbox)
    terminal.resize(120, 40)
    terminal.type('until [ "$(stty size)" = "40 120" ]; do sleep 0.05; done; echo "still $kept"\r')
    await terminal.shows(/still 42/)
    await terminal.shows(PROMPT)
    terminal.type('exit 7\r')
    await terminal.shows(/ended 7, restored/)
  })

  test("adds nothing to a program's output", async () => {
    await using terminal = onTerminal(`berth exec $id sh -c 'stty -opost; printf "a\\nb"'`)
    expect(await terminal.shows(/restored/)).toBe('a\nbended 0, restored')
  })

  test.each([
    ['SIGTERM', 143, () => process.kill(Number(readFileSync(join(folder, 'pid'))), 'SIGTERM')],
    ['Enter, ~ and .', 129, (type: (keys: string) => unknown) => type('\r~.')],
  ])('`shell` restores the terminal and its screen when %s ends it', async (_, code, end) => {
    await using terminal = onTerminal(`sh -c 'echo $$ > pid; exec berth shell $id'`)
    await terminal.shows(PROMPT)
    end(terminal.type)
    expect(await terminal.shows(new RegExp(`ended ${code}, restored`))).toContain(SHOW_CURSOR)
  })

  test('`shell` restores the terminal and says why when its sandbox is paused', async () => {
    const paused = await server.create()
    await using terminal = onTerminal(`berth shell ${paused.sandboxId}`)
    await terminal.shows(PROMPT)
    await paused.pause()
    expect(await terminal.shows(/ended 125, restored/)).toContain(`is paused\r\nResume it with \`berth resume`)
    await paused.kill()
  })

  test('`shell` with no terminal reads a script', async () => {
    expect(await output(`echo 'echo $((1 + 1))' | berth shell $id`)).toBe('2\n')
  })
}
