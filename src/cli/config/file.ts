import { readFileSync } from 'node:fs'
import { closest } from 'fastest-levenshtein'
import { parse, TomlError } from 'smol-toml'
import { messageOf } from '../../common/errors.ts'
import { mistake } from '../failure.ts'
import { SECRET_KEYS, type ServerCommand, settings, variableOf } from './settings.ts'

function readToml(file: string): Record<string, unknown> {
  let text: string
  try {
    text = new TextDecoder('utf-8', { fatal: true }).decode(readFileSync(file))
  } catch (error) {
    throw mistake(`cannot read ${file}: ${error instanceof TypeError ? 'save it as UTF-8' : messageOf(error)}`)
  }
  try {
    return parse(text)
  } catch (error) {
    if (!(error instanceof TomlError)) throw error
    const why = error.message.split('\n', 1).join().replace('Invalid TOML document: ', '')
    throw mistake(`${file}, line ${error.line}: ${why}\nIt must be TOML, with lines like port = 7480 and host = "::1"`)
  }
}

/** Why a key may not stand in this command's file. `doctor` looks at the file of any other. */
function objection(key: string, value: unknown, command: ServerCommand): string | undefined {
  const owners = settings.filter((setting) => setting.key === key).flatMap(({ commands }) => commands)
  if (value?.constructor === Object || (value && Object.getPrototypeOf(value) === null))
    return `[${key}] is a table, and settings stand at the top level`
  if (owners.includes(command) || (owners.length > 0 && command === 'doctor')) return undefined
  if (owners.length > 0) return `${key} is a setting of \`berth ${owners[0]}\`, and not of \`berth ${command}\``
  const nearest = closest(key.toLowerCase().replace(/^berth_/, ''), [...settings.map(({ key }) => key), ...SECRET_KEYS])
  if (SECRET_KEYS.includes(nearest))
    return `${key} is no setting. Secrets are variables, such as ${variableOf(nearest)}`
  return `${key} is no setting. Did you mean ${nearest}?`
}

/** The file's values by their keys, all of which are known. */
export function readConfigFile(file: string, command: ServerCommand): Record<string, unknown> {
  const values = readToml(file)
  for (const [key, value] of Object.entries(values)) {
    const why = objection(key, value, command)
    if (why) throw mistake(`${file}: ${why}`)
  }
  return values
}
