import { resolve } from 'node:path'
import { InvalidArgumentError } from 'commander'
import { DAY, HOUR, MINUTE, SECOND } from '../common/limits.ts'

// Each of these turns what a user wrote into a value, or says what it must be.

export const between = (least: number, most: number) => (text: string) => {
  if (!/^\d+$/.test(text) || Number(text) < least || Number(text) > most) {
    throw new InvalidArgumentError(`It must be a whole number from ${least} to ${most}.`)
  }
  return Number(text)
}

/** A sandbox's CPUs, and its memory and disk in MiB. */
export const sizes = { cpus: between(1, 1024), memory: between(256, 2 ** 24), disk: between(16, 2 ** 24) }

export const matching = (isValid: (text: string) => boolean, advice: string) => (text: string) => {
  if (!isValid(text)) throw new InvalidArgumentError(advice)
  return text
}

export const oneOf = (choices: readonly string[]) =>
  matching((text) => choices.includes(text), `It must be one of ${choices.join(', ')}.`)

export function yesOrNo(text: string): boolean {
  if (!/^(true|yes|on|1|false|no|off|0)$/i.test(text)) throw new InvalidArgumentError('It must be true or false.')
  return /^(true|yes|on|1)$/i.test(text)
}

/** Collects `NAME=VALUE`. A name alone takes its value from `usual`. */
export const pairs =
  (usual: Record<string, string | undefined> = {}) =>
  (text: string, earlier: Record<string, string> = {}) => {
    const [name = '', value = usual[name]] = text.split(/=(.*)/s, 2)
    if (!name || typeof value !== 'string') throw new InvalidArgumentError('It needs a value, as NAME=VALUE.')
    return { ...earlier, [name]: value }
  }

export const repeatable =
  <T>(one: (text: string) => T) =>
  (text: string, earlier: T[] = []) => [...earlier, one(text)]

export const isOrigin = (text: string) => /^https?:\/\/[\w.:[\]-]+\/?$/.test(text) && URL.canParse(text)
export const origin = matching(isOrigin, 'It must be like https://berth.example.com.')

/** npm runs scripts in the checkout, but a relative path means one from where the user stood. */
export function path(text: string): string {
  if (!text) throw new InvalidArgumentError('It must be a path.')
  const isMovedByNpm = process.env.npm_package_json === resolve('package.json')
  return resolve((isMovedByNpm && process.env.INIT_CWD) || '', text)
}

export const UNITS = { s: SECOND, m: MINUTE, h: HOUR, d: DAY }

/** In milliseconds. */
export function duration(text: string): number {
  const [, count, unit = 's'] = /^([1-9]\d{0,6})([smhd])?$/.exec(text) ?? []
  if (!count) throw new InvalidArgumentError('It must be like 90s, 15m, 2h or 7d.')
  return Number(count) * UNITS[unit as keyof typeof UNITS]
}
