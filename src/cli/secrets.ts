import { BerthError } from '../common/errors.ts'

// Secrets come from the environment, as anyone on the machine can read a command line.

const SHORTEST = 32

const unset = (name: string, why: string) => new BerthError('invalid_argument', `set ${name}: ${why}`)

/** A secret that is kept in a file often ends in a newline, which is not part of it. */
export function variable(name: string, neededBecause?: string): string | undefined {
  const value = process.env[name]?.trim() || undefined
  if (!value && neededBecause) throw unset(name, neededBecause)
  return value
}

export function secret(name: string, neededBecause?: string): string | undefined {
  const value = variable(name, neededBecause)
  if (value && value.length < SHORTEST)
    throw unset(`${name} to ${SHORTEST} characters or more`, 'try `openssl rand -hex 32`')
  return value
}

export function databaseUrl(neededBecause?: string): string | undefined {
  const url = variable('BERTH_DATABASE_URL', neededBecause)
  if (url && !(/^postgres(ql)?:\/\//.test(url) && URL.canParse(url))) {
    throw unset(
      'BERTH_DATABASE_URL to a URL',
      'like postgres://USER:PASSWORD@HOST/NAME, with any odd characters percent-encoded',
    )
  }
  return url
}
