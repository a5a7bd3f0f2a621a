import type { CommandHandle, Sandbox } from 'e2b'
import { until } from './until.ts'

const PROGRAM = `
import ast, json, socket, struct, sys, threading

def dial(host, port): return socket.create_connection((host, port), timeout=60)

def drain(s): return b''.join(iter(lambda: s.recv(1 << 16), b''))

def echo(s, text=b'hi'):
    s.sendall(text)
    return s.recv(99)

def get(host, claim=None, port=80):
    with dial(host, port) as s:
        s.sendall(f'GET / HTTP/1.1\\r\\nHost: {claim or host}\\r\\nConnection: close\\r\\n\\r\\n'.encode())
        return drain(s).split(b'\\r\\n\\r\\n')[1]

for _line in sys.stdin:
    try:
        *_steps, _last = ast.parse(json.loads(_line)).body
        exec(compile(ast.Module(_steps, []), 'test', 'exec'))
        _value = eval(compile(ast.Expression(_last.value), 'test', 'eval'))
    except (ConnectionResetError, BrokenPipeError): _value = 'reset'
    except socket.gaierror: _value = 'no such name'
    except Exception as _error: _value = repr(_error)
    print(json.dumps(_value, default=lambda it: it.decode() if type(it) is bytes else repr(it)), flush=True)
`

/** Runs statements, and gives the value of the last, or how they failed: `reset`, `no such name` or the exception. */
export type Python = (code: string) => Promise<unknown>

/** One interpreter in the guest. It keeps its sockets between calls, and saves starting a process for each. */
export async function startPython(sandbox: Sandbox): Promise<Python> {
  const options = { background: true, stdin: true, timeoutMs: 0, envs: { PROGRAM } } as const
  const handle: CommandHandle = await sandbox.commands.run('exec python3 -c "$PROGRAM"', options)
  let calls = 0
  return async (code) => {
    const call = calls++
    await sandbox.commands.sendStdin(handle.pid, `${JSON.stringify(code)}\n`)
    return JSON.parse(await until(() => handle.stdout.split('\n').slice(0, -1)[call], { ms: 100_000 }))
  }
}
