import { afterAll, expect, test } from 'bun:test'
import { chownSync, mkdirSync, mkdtempSync, rmSync, statSync, symlinkSync } from 'node:fs'
import { tmpdir } from 'node:os'
import { join } from 'node:path'
import { Jail, uidOf } from '../../src/runtimes/firecracker/jail.ts'

const folder = mkdtempSync(join(tmpdir(), 'berth-jail-'))
afterAll(() => rmSync(folder, { recursive: true }))

test.each(['disk', 'state.next', 'dev/net'])(
  'a jail with a link at %s is refused, and it is not followed',
  async (name) => {
    const jail = new Jail({ name, folder, build: '' })
    const target = mkdtempSync(join(folder, 'target-'))
    chownSync(target, uidOf(1), 0)
    mkdirSync(join(jail.root, 'dev'), { recursive: true })
    symlinkSync(target, join(jail.root, name))
    await expect(jail.seal()).rejects.toThrow('has put a link')
    expect(statSync(target).uid).toBe(uidOf(1))
  },
)
