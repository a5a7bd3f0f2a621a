import { shellQuote } from '../../common/shell.ts'
import type { Environment } from '../../wire/operations.ts'
import { failure, type Kernel, KernelProcess, type RunCell, type Surroundings, VARIABLE_NAME } from './kernel.ts'
import { END_MARK, pipedCells } from './piped-cells.ts'

// An interactive shell answers an interrupt or a syntax error by going back to its prompt, with its state intact.
const COMMAND = ['/bin/bash', '--norc', '--noediting', '+H', '+o', 'history', '-i']

/** The mark is spelled with escapes, so that listing the shell's functions does not print it. */
const MARK = [...Buffer.from(END_MARK)].map((byte) => `\\x${byte.toString(16)}`).join('')

/** The outputs are sockets, which `>/dev/stderr` cannot open, so they go through pipes. */
const SET_UP = [
  `exec > >(trap '' INT; exec cat) 2> >(trap '' INT; exec cat >&2)`,
  'exec {__berth_out}>&1 {__berth_err}>&2',
  `__berth_end() { local status=$? fd; set +exv; PS0= PS1= PS2=; for fd in $__berth_out $__berth_err; do builtin printf '${MARK}%s %s\\n' $__berth_cell $status >&$fd; done; }`,
  `readonly PROMPT_COMMAND='{ __berth_end; } 2>/dev/null'`,
].join('; ')

const assignments = (env: Environment) =>
  Object.entries(env).flatMap(([name, value]) => (VARIABLE_NAME.test(name) ? `${name}=${shellQuote(value)}` : []))

export function bashKernel(surroundings: Surroundings): Kernel {
  const process = new KernelProcess(COMMAND, surroundings)
  const send = pipedCells(process)

  const run: RunCell = async ({ code, env, adopt }, emit) => {
    const adoption = adopt ? [...assignments(adopt).map((each) => `export ${each}`), 'RANDOM=$SRANDOM'] : []
    const source = [...assignments(env), `. /dev/fd/9 9<<<${shellQuote(code)} </dev/null`].join(' ')
    const status = await send((cell) => [`__berth_cell=${cell}`, ...adoption, source].join('; '), emit)
    if (status !== '0') emit(failure('ExitStatus', status ?? ''))
  }

  const setUp = send(
    (cell) => `${SET_UP}; __berth_cell=${cell}`,
    () => {},
  )
  return { process, ready: setUp.then(() => run) }
}
