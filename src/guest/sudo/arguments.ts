import { parseArgs } from 'node:util'
import type { SudoRequest } from './protocol.ts'

const flag = (short: string) => ({ type: 'boolean', short }) as const
const options = {
  user: { type: 'string', short: 'u' },
  group: { type: 'string', short: 'g' },
  'preserve-env': flag('E'),
  login: flag('i'),
  shell: flag('s'),
  'set-home': flag('H'),
  // These concern passwords, and there are none.
  prompt: { type: 'string', short: 'p' },
  'non-interactive': flag('n'),
  stdin: flag('S'),
  askpass: flag('A'),
  'reset-timestamp': flag('k'),
  'remove-timestamp': flag('K'),
  validate: flag('v'),
} as const

const USAGE = 'usage: sudo [-EHinsS] [-u user] [-g group] [--preserve-env=list] [VAR=value] [command ...]'

/** What sudo's default policy lets through without `-E`. */
const ALWAYS_KEPT = /^(TERM|COLORTERM|COLORS|LS_COLORS|DISPLAY|HOSTNAME|LANG|LANGUAGE|LC_\w+|TZ|PS1|PS2)$/
const ASSIGNMENT = /^([A-Za-z_]\w*)=(.*)$/s

/** Undefined if there is nothing to run, as for `sudo -v`. */
export function parseSudo(args: string[], callerEnv: Record<string, string>): Omit<SudoRequest, 'cwd'> | undefined {
  const { tokens } = parseArgs({ args, options, strict: false, allowPositionals: true, tokens: true })
  const given = new Map<string, string | undefined>()
  const assigned: Record<string, string> = {}
  let argv: string[] = []
  for (const token of tokens) {
    const [, name, value] = (token.kind === 'positional' && ASSIGNMENT.exec(token.value)) || []
    if (name) assigned[name] = value ?? ''
    else if (token.kind === 'positional') {
      argv = args.slice(token.index)
      break
    } else if (token.kind === 'option') {
      if (!Object.hasOwn(options, token.name)) throw new Error(`option ${token.rawName} is not supported\n${USAGE}`)
      if (options[token.name as keyof typeof options].type === 'string' && token.value === undefined)
        throw new Error(`option ${token.rawName} needs a value\n${USAGE}`)
      given.set(token.name, token.value)
    }
  }
  const shell = given.has('login') ? 'login' : given.has('shell') ? 'plain' : undefined
  if (argv.length === 0 && !shell) {
    if (['validate', 'reset-timestamp', 'remove-timestamp'].some((name) => given.has(name))) return undefined
    throw new Error(USAGE)
  }
  const listed = given.get('preserve-env')?.split(',')
  const keepAll = given.has('preserve-env') && !listed
  const kept = Object.entries(callerEnv).filter(
    ([name]) => ALWAYS_KEPT.test(name) || listed?.includes(name) || (keepAll && name !== 'PATH'),
  )
  return {
    user: given.get('user') ?? 'root',
    group: given.get('group'),
    shell,
    setHome: given.has('set-home') || shell === 'login',
    argv,
    env: { ...Object.fromEntries(kept), ...assigned },
  }
}
