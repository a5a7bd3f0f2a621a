import { readFileSync, statSync } from 'node:fs'
import { isAbsolute, join, resolve } from 'node:path'
import { BerthError } from '../common/errors.ts'
import type { Credentials } from '../linux/spawn.ts'
import { templateDefaults } from './template-defaults.ts'
import { turn } from './turn.ts'

export interface User extends Credentials {
  name: string
  home: string
  shell: string
}

/** Not every image has accounts, and a build needs this one to make them. */
const ROOT = ['root', 'x', '0', '0', '', '/root']

/** A colon-separated table, read again whenever the file changes. */
function table(path: string): () => string[][] {
  let version: string | undefined
  let rows: string[][] = []
  let lookedIn: number | undefined
  return () => {
    if (turn.number && lookedIn === turn.number) return rows
    const stats = statSync(path, { throwIfNoEntry: false })
    const current = `${stats?.ino}:${stats?.size}:${stats?.mtimeMs}`
    if (current !== version) rows = stats?.isFile() ? parseTable(readFileSync(path, 'utf8')) : []
    version = current
    lookedIn = turn.number
    return rows
  }
}

const parseTable = (text: string) =>
  text
    .split('\n')
    .map((line) => line.split(':'))
    .filter((row) => /^\d+$/.test(row[2] ?? ''))

const accounts = table('/etc/passwd')
const groups = table('/etc/group')

/** Finds a row by name, or by number when written as `#1000`. */
const named = (rows: string[][], name: string) => rows.find((row) => row[0] === name || `#${row[2]}` === name)

export function findUser(wanted = templateDefaults.user): User {
  const [name, , uid, gid, , home, shell] = named(accounts(), wanted) ?? named([ROOT], wanted) ?? []
  if (!name) throw new BerthError('unauthenticated', `the sandbox has no user named ${JSON.stringify(wanted)}`)
  return {
    name,
    uid: Number(uid),
    gid: Number(gid),
    home: home || '/',
    shell: shell || '/bin/sh',
    get groups() {
      const memberships = groups().filter((row) => row[3]?.split(',').includes(name))
      return [Number(gid), ...memberships.map((row) => Number(row[2]))]
    },
  }
}

export function findGroup(name: string): number | undefined {
  const row = named(groups(), name)
  return row && Number(row[2])
}

/** Names owners as the tables stand now. One serves a whole listing. */
export function ownerNames() {
  const nameIn = (rows: string[][]) => (id: number) => named(rows, `#${id}`)?.[0] ?? String(id)
  return { user: nameIn(accounts()), group: nameIn(groups()) }
}

/** Relative paths and `~` start from the user's home. */
export function resolvePath(path: string, user: User): string {
  if (isAbsolute(path)) return resolve(path)
  return resolve(join(user.home, path.replace(/^~(\/|$)/, '')))
}
