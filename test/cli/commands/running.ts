import { expect, test } from 'bun:test'
import { SAME_KEYPRESS_MS } from '../../../src/cli/attach.ts'
import { until } from '../../support/until.ts'
import { expectRefusal, id, labelled, output, sandbox, server, shell, start } from './fixture.ts'

export function running() {
  test("`run` gives the command's own streams and exit code, and removes its sandbox", async () => {
    const line = `echo in | berth run -m test=ends -e A=1 -e B -w /tmp -u root sh -c 'cat; echo $A $B $PWD $USER >&2; exit 3'`
    expect(await shell(line, { B: 'here' })).toEqual({ code: 3, stdout: 'in\n', stderr: '1 here /tmp root\n' })
    expect(await labelled('ends')).toEqual([])
  })

  test('arguments stay arguments, and the login profile applies', async () => {
    await sandbox.commands.run('echo export FROM_PROFILE=yes > /etc/profile.d/test.sh', { user: 'root' })
    expect(await output(`berth exec $id -- printf '<%s>' 'a b' '$HOME;' '' '*' --help`)).toBe(
      '<a b><$HOME;><><*><--help>',
    )
    expect(await output('berth exec $id printenv FROM_PROFILE')).toBe('yes\n')
  })

  test('any bytes pass both ways, well beyond a window', async () => {
    expect(await output('head -c 5000000 /dev/urandom > bytes; berth exec $id cat < bytes | cmp - bytes')).toBe('')
  })

  test('a signal gives 128+n, a missing program 127, and a failure of Berth 125', async () => {
    expect((await shell(`berth exec $id sh -c 'kill -USR1 $$'`)).code).toBe(138)
    await Promise.all([
      expectRefusal('berth exec $id absent', 127, /absent: not found/),
      expectRefusal('berth run -t absent true', 125, /template "absent" was not found\n.*berth templates ls/),
      expectRefusal('berth exec $id -u root id', 125, /the command must follow/),
      expectRefusal('berth run --cpus x true', 125, /whole number/),
      expectRefusal('berth exec "" true', 125, /cannot be empty/),
    ])
  })

  test('a closed stdout ends the command quietly', async () => {
    expect(await shell('berth exec $id yes closed | head -1')).toEqual({ code: 141, stdout: 'closed\n', stderr: '' })
    await until(async () => (await sandbox.commands.list()).length === 0)
  })

  test("Ctrl-C is the command's to handle, and another kills one that goes on", async () => {
    await using run = start([
      'exec',
      id,
      'bash',
      '-c',
      'trap "echo handled" INT; echo ready; while :; do sleep 9; done',
    ])
    await run.prints('ready')
    process.kill(-run.pid, 'SIGINT')
    await run.prints('handled')
    await Bun.sleep(2 * SAME_KEYPRESS_MS)
    process.kill(-run.pid, 'SIGINT')
    expect(await run.exit).toBe(137)
    await until(async () => (await sandbox.commands.list()).length === 0)
  })

  test('`run` removes its sandbox on SIGTERM', async () => {
    await using run = start(['run', '-m', 'test=signal', 'sh', '-c', 'echo ready; sleep 999'])
    await run.prints('ready')
    process.kill(run.pid, 'SIGTERM')
    expect([await run.exit, await labelled('signal')]).toEqual([143, []])
  })

  test('a reader that stalls holds the command back, while `run` keeps renewing a short life', async () => {
    const flood = 'head -c 50000000 /dev/zero; touch /tmp/flooded'
    const ended = shell(`berth run -m test=stalled sh -c '${flood}' | until [ -e go ]; do sleep 0.1; done`)
    const first = await until(async () => (await labelled('stalled'))[0])
    expect(Date.parse(first.endAt) - Date.now()).toBeLessThanOrEqual(30_000)
    await until(async () => (await labelled('stalled'))[0]?.endAt !== first.endAt)
    expect(
      (await shell(`berth exec ${first.sandboxID} test -e /tmp/flooded; code=$?; touch go; exit $code`)).code,
    ).toBe(1)
    expect(await ended).toEqual({ code: 141, stdout: '', stderr: '' })
    expect((await server.api('GET', `/sandboxes/${first.sandboxID}`)).status).toBe(404)
  })
}
