import { expect, test } from 'bun:test'
import { expectRefusal, output, shell } from './fixture.ts'
import { onTerminal } from './pty.ts'

export function templates() {
  test('a Dockerfile that is missing or wrong is named', async () => {
    await expectRefusal('berth templates build app nowhere', 1, /cannot read the Dockerfile.*\n.*--file/)
    await expectRefusal('echo RUN true > wrong.txt; berth templates build app -f wrong.txt', 1, /must contain a FROM/)
  })

  test('a build shows its log, says which step failed, keeps that log, and can be removed', async () => {
    const dockerfile = String.raw`FROM e2bdev/base\nCOPY note /note\nRUN cat /note; exit 9\n`
    await output(
      String.raw`mkdir app; printf '\033[31mcopied\033[0m\n' > app/note; printf '${dockerfile}' > app/Dockerfile`,
    )
    const { code, stdout, stderr } = await shell('berth templates build app app')
    expect([code, stdout]).toEqual([1, expect.stringMatching(/COPY note.*RUN cat.*\ncopied\n/s)])
    const [, again = ''] =
      /^berth: the build failed: step \d.* 9\b.*\n.*: (berth templates logs .*)\n$/.exec(stderr) ?? []
    expect(await output(again)).toBe(stdout)
    expect(await output('berth templates ls')).toMatch(/^app +error /m)
    expect(await output('berth templates rm app && berth templates ls')).not.toMatch(/^app +/m)
  })

  test('a first use outlasts the patience of the server', async () => {
    const answers = [
      Response.json({ reason: 'being_built', message: 'call again' }, { status: 503 }),
      Response.json({ sandboxID: 'made' }),
    ]
    const calls: string[] = []
    using slow = Bun.serve({
      hostname: '127.0.0.1',
      port: 0,
      fetch({ method, url }) {
        if (method !== 'GET') calls.push(`${method} ${new URL(url).pathname}`)
        return (method === 'POST' && answers.shift()) || Response.json([])
      },
    })
    expect(await output('berth templates prepare slow', { E2B_API_URL: slow.url.origin })).toBe('slow is ready\n')
    expect(calls.slice(0, 2)).toEqual(['POST /sandboxes', 'POST /sandboxes'])
    expect(calls).toContain('DELETE /sandboxes/made')
  })

  test("`prepare` starts a template, and a first use shows its build's steps until Ctrl-C", async () => {
    expect(await output('berth templates prepare base')).toBe('base is ready\n')
    await using terminal = onTerminal('berth run -t code-interpreter-v1 true')
    await terminal.shows(/Building code-interpreter-v1.*\[1\/\d\] RUN python3 -m pip/s)
    terminal.type('\x03')
    await terminal.shows(/ended 130, restored/)
  })
}
