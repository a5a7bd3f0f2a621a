import { dirname, resolve } from 'node:path'
import { type Command, Option } from 'commander'
import { closest, distance } from 'fastest-levenshtein'
import { messageOf } from '../../common/errors.ts'
import { mistake } from '../failure.ts'
import { path, repeatable } from '../values.ts'
import { readConfigFile } from './file.ts'
import { SECRET_KEYS, type ServerCommand, type Setting, settings, settingsOf, variableOf } from './settings.ts'

type Environment = Record<string, string | undefined>

const propertyOf = ({ key }: Setting) => new Option(`--${key}`).attributeName()

export function addSettings(command: Command, name: ServerCommand): Command {
  command.option('--config <file>', 'read settings from this TOML file (default: BERTH_CONFIG)', path)
  for (const { key, value, about, parse, isList, default: usual } of settingsOf(name)) {
    const help = `${about}${isList ? ' (repeatable)' : ''}${usual === undefined ? '' : ` (default: ${usual})`}`
    if (!value) command.option(`--${key}`, help).addOption(new Option(`--no-${key}`).hideHelp())
    else if (isList) command.option(`--${key} ${value}`, help, repeatable(parse))
    else command.option(`--${key} ${value}`, help, parse)
  }
  return command
}

/** The message leaves the value out, as a proxy's address can hold a password. */
function parsed(setting: Setting, given: unknown, where: string, folder?: string) {
  const { parse, isList } = setting
  const one = (value: unknown) => {
    if (typeof value === 'object') throw new Error('It must be a single number, switch or text.')
    if (typeof value === 'boolean' && setting.value) throw new Error('It is no switch, and needs a value.')
    // A relative path in a file starts at that file's folder.
    return parse(parse === path && folder && value ? resolve(folder, String(value)) : String(value))
  }
  try {
    return isList ? [given].flat().map(one) : one(given)
  } catch (error) {
    throw mistake(`${where} is invalid. ${messageOf(error)}`)
  }
}

function fromEnvironment(setting: Setting, env: Environment) {
  const name = variableOf(setting.key)
  const text = env[name]?.trim()
  return text ? parsed(setting, setting.isList ? text.split(/[\s,]+/).filter(Boolean) : text, name) : undefined
}

/** A flag overrides a variable, and that the file. The file is checked whole, whatever overrides it. */
export function resolveSettings(command: ServerCommand, flags: Record<string, unknown>, env: Environment) {
  const file = flags.config ? String(flags.config) : env.BERTH_CONFIG && path(env.BERTH_CONFIG)
  const written = file ? readConfigFile(file, command) : {}
  const entries = settingsOf(command).map((setting) => {
    const { key } = setting
    const fromFile =
      file && key in written ? parsed(setting, written[key], `${file}: ${key}`, dirname(file)) : undefined
    const value = flags[propertyOf(setting)] ?? fromEnvironment(setting, env) ?? fromFile ?? setting.default
    if (setting.neededBy === command && [value ?? []].flat().length === 0)
      throw mistake(`\`berth ${command}\` needs --${key} ${setting.value}, or ${variableOf(key)}: ${setting.about}`)
    return [propertyOf(setting), value]
  })
  return Object.fromEntries(entries)
}

/** Warnings only, and only for near misses: other programs set variables with this prefix too. */
export function misspeltVariables(env: Environment): string[] {
  const known = ['config', ...SECRET_KEYS, ...settings.map(({ key }) => key)].map(variableOf)
  return Object.keys(env)
    .filter((name) => name.startsWith('BERTH_') && !known.includes(name))
    .flatMap((name) => {
      const nearest = closest(name, known)
      return distance(name, nearest) <= 2 ? `${name} is no setting. Did you mean ${nearest}?` : []
    })
}
