import { describe, expect, test } from 'bun:test'
import { type RunCodeOpts, TimeoutError } from '@e2b/code-interpreter'
import type { Rig } from './interpreter.isolated.ts'

/** The same programs in each language. */
export const PROGRAMS = {
  python: {
    keep: 'kept = 41',
    recall: 'print(kept + 1)',
    who: 'import os; os.system("echo $(whoami) $PWD $(sudo whoami)");',
    variables: 'import os; print(os.environ.get("GIVEN"), os.environ.get("ONCE", "unset"), sep=",")',
    untilFile: `import os, sys, time
print("out"); print("érr", file=sys.stderr)
while not os.path.exists("/tmp/python"): time.sleep(0.02)`,
    spin: 'while True: pass',
    wait: 'import asyncio; await asyncio.sleep(1000)',
    broken: 'def (',
    die: 'import os; os._exit(3)',
    random: 'import random, numpy; print(random.random(), numpy.random.rand())',
  },
  javascript: {
    keep: 'const kept = await Promise.resolve(41)',
    recall: 'console.log(String(kept + 1))',
    who: `import { execSync } from 'node:child_process'; console.log(String(execSync('echo $(whoami) $PWD $(sudo whoami)')).trim())`,
    variables: 'console.log([process.env.GIVEN, process.env.ONCE ?? "unset"].join())',
    untilFile: `console.log("out"); console.error("érr")
while (!require("node:fs").existsSync("/tmp/javascript")) await Bun.sleep(20)`,
    spin: 'for (;;) {}',
    wait: 'await new Promise(() => {})',
    broken: 'const (',
    die: 'process.exit(3)',
    random:
      'console.log([Math.random(), crypto.randomUUID(), crypto.getRandomValues(new Uint32Array(2)).join("")].join(" "))',
  },
  bash: {
    keep: 'declare kept=41',
    recall: 'echo $((kept + 1))',
    who: 'echo $(whoami) $PWD $(sudo whoami)',
    variables: 'echo "$(printenv GIVEN),$(printenv ONCE || echo unset)"',
    untilFile: 'echo out\necho érr >/dev/stderr\nuntil [ -e /tmp/bash ]; do sleep 0.02; done',
    spin: 'spin() { while :; do :; done; }; spin; kept=0',
    wait: 'sleep 1000; kept=0',
    broken: 'echo "unclosed',
    die: 'exit 3',
    random: 'echo $RANDOM$RANDOM$RANDOM',
  },
}

export function languages({ sandbox }: Rig) {
  describe.each(Object.entries(PROGRAMS))('%s', (language, programs) => {
    const run = (code: string, options?: RunCodeOpts) => sandbox.runCode(code, { language, ...options })
    const printed = async (code: string, options?: RunCodeOpts) => {
      const { logs, error } = await run(code, options)
      expect([error, logs.stderr]).toEqual([undefined, []])
      return logs.stdout.join('')
    }

    test('state is kept between calls, and through a syntax error', async () => {
      await printed(programs.keep)
      expect((await run(programs.broken)).error).toBeDefined()
      expect(await printed(programs.recall)).toBe('42\n')
    })

    test('code runs as the user, at home, with sudo', async () => {
      expect(await printed(programs.who)).toBe('user /home/user root\n')
    })

    test("the sandbox's variables are there, and a call's own last for that call", async () => {
      const envs = { GIVEN: 'for now', ONCE: `'"$x\n` }
      expect(await printed(programs.variables, { envs })).toBe(`for now,${language === 'bash' ? `'"$x` : envs.ONCE}\n`)
      expect(await printed(programs.variables)).toBe('at create,unset\n')
    })

    test('output arrives while the code still runs', async () => {
      const onStdout = () => sandbox.files.write(`/tmp/${language}`, '')
      const { logs } = await run(programs.untilFile, { onStdout })
      expect([logs.stdout.join(''), logs.stderr.join('')]).toEqual(['out\n', 'érr\n'])
    })

    test.each(['spin', 'wait'])('a timeout interrupts a %s, and keeps the state', async (name) => {
      const timedOut = await run(programs[name], { timeoutMs: 500, envs: { ONCE: 'set' } }).catch((error) => error)
      expect(timedOut).toBeInstanceOf(TimeoutError)
      expect(await printed(programs.recall)).toBe('42\n')
      expect(await printed(programs.variables)).toBe('at create,unset\n')
    })

    test('a kernel that dies is reported, and replaced', async () => {
      const { error } = await run(programs.die)
      expect(error).toMatchObject({ name: 'KernelDied', value: expect.stringContaining('code 3') })
      expect(await printed(programs.variables)).toBe('at create,unset\n')
    })
  })

  test('JavaScript and TypeScript give values and errors', async () => {
    const { results } = await sandbox.runCode('const n: number = 2; ({ n })', { language: 'ts' })
    expect(results).toMatchObject([{ text: '{ n: 2 }', json: { n: 2 }, isMainResult: true }])
    const { error } = await sandbox.runCode('function fail() { throw new RangeError("no") }; fail()', {
      language: 'js',
    })
    expect(error).toMatchObject({ name: 'RangeError', value: 'no', traceback: expect.stringContaining('at fail') })
  })

  test("bash's last status is its error, and `set -e` does not outlast its call", async () => {
    await sandbox.runCode('set -ex', { language: 'bash' })
    const { error, logs } = await sandbox.runCode('cat; (exit 7)', { language: 'bash' })
    expect([error?.name, error?.value, logs.stderr]).toEqual(['ExitStatus', '7', []])
  })
}
