import { afterAll, expect, test } from 'bun:test'
import { FileNotFoundError, FileType, InvalidArgumentError } from 'e2b'
import { failure, RawClient, sh } from '../support/envd.ts'
import { Server } from '../support/server.ts'

const server = await Server.start('--workers', '1')
afterAll(() => server.close())
const sandbox = await server.create({ timeoutMs: 3_600_000 })
const { files } = sandbox
const raw = new RawClient(server, sandbox)

test('what a call creates belongs to its user, parent folders included', async () => {
  await files.write('/srv/a/b/file', 'x')
  await files.write('own/file', 'x', { user: 'root' })
  expect([await files.makeDir('/srv/c/d'), await files.makeDir('/srv/c/d')]).toEqual([true, false])
  expect(await sh(sandbox, 'stat -c %U:%a /srv /srv/a /srv/a/b/file /srv/c/d /root/own/file', { user: 'root' })).toBe(
    'root:755\nuser:755\nuser:644\nuser:755\nroot:644',
  )
})

test('an entry states its type, size, mode, owner and time', async () => {
  await sh(sandbox, 'printf 12345 >stated; chmod 751 stated; touch -d @1000000000 stated')
  expect(await files.getInfo('~/stated')).toMatchObject({
    ...{ name: 'stated', path: '/home/user/stated', type: FileType.FILE, size: 5, mode: 0o751 },
    ...{ permissions: '-rwxr-x--x', owner: 'user', group: 'user', modifiedTime: new Date(1e12) },
  })
})

test('an overwrite keeps the mode, and works on a program that is running', async () => {
  await sh(sandbox, 'cp /bin/sleep napper; chmod 750 napper; ./napper 300 &>/dev/null &')
  await files.write('napper', '#!/bin/sh\necho new')
  expect(await sh(sandbox, 'stat -c %a napper; ./napper')).toBe('750\nnew')
})

test('a write goes through a symbolic link, dangling or not, and a removal does not', async () => {
  await sh(sandbox, 'mkdir -p links/real; cd links; echo old >real/a; ln -s real/a a; ln -s real/b b; ln -s real dir')
  await files.write([
    { path: 'links/a', data: 'A' },
    { path: 'links/b', data: 'B' },
    { path: 'links/dir/c', data: 'C' },
  ])
  expect(await files.getInfo('links/a')).toMatchObject({ symlinkTarget: '/home/user/links/real/a' })
  expect((await files.list('links/dir')).map(({ name }) => name)).toEqual(['a', 'b', 'c'])
  for (const link of ['a', 'b', 'dir']) await files.remove(`links/${link}`)
  expect(await sh(sandbox, 'ls links; cat links/real/*')).toBe('real\nABC')
})

test('a listing shows dangling and looping links, and follows none', async () => {
  await sh(sandbox, 'mkdir loops; cd loops; ln -s . self; ln -s gone dangling; ln -s loop loop')
  expect((await files.list('loops', { depth: 5 })).map(({ name }) => name)).toEqual(['dangling', 'loop', 'self'])
  expect(await failure(files.read('loops/loop'))).toBeInstanceOf(InvalidArgumentError)
  expect(await failure(files.write('loops/loop', 'x'))).toBeInstanceOf(InvalidArgumentError)
})

test('a write to a hard link shows under every name', async () => {
  await sh(sandbox, 'echo a long old text >first; ln first second')
  await files.write('second', 'new')
  expect(await sh(sandbox, 'cat first; stat -c :%h first')).toBe('new:2')
})

test('files of the image and of other file systems can be replaced, moved and removed', async () => {
  await files.write('/etc/issue', 'replaced')
  await files.write('/dev/shm/shared', 'in memory')
  await files.write('/dev/null', 'dropped')
  await files.rename('/usr/share/common-licenses', '/opt/licenses')
  await files.remove('/usr/share/doc/git')
  expect(await sh(sandbox, 'cat /etc/issue /dev/shm/shared /dev/null')).toBe('replacedin memory')
  expect([await files.exists('/opt/licenses/GPL-3'), await files.exists('/usr/share/doc/git')]).toEqual([true, false])
})

test('files under /proc are read to their end, by any name', async () => {
  await sh(sandbox, 'ln -s /proc/meminfo memory')
  for (const path of ['/proc/meminfo', 'memory']) expect(await files.read(path)).toMatch(/^MemTotal:.*\n$/s)
  expect((await files.list('/proc/1', { depth: 2 })).map(({ path }) => path)).toContain('/proc/1/fd/0')
})

test('a FIFO or a device is refused, and never blocks the agent', async () => {
  await sh(sandbox, 'mkfifo fifo; exec 3<>fifo; sleep 300 &>/dev/null &')
  for (const attempt of [() => files.read('fifo'), () => files.read('/dev/zero'), () => files.write('fifo', 'x')])
    expect((await failure(attempt())).message).toContain('not a regular file')
  expect((await files.getInfo('fifo')).permissions).toStartWith('p')
})

test('uploads carry on after root has removed their staging folder', async () => {
  await sh(sandbox, 'rm -rf /.berth/uploads', { user: 'root' })
  await files.write('after', 'written')
  expect(await files.read('after')).toBe('written')
})

const ODD_NAMES = ['a b', 'é😀日本', "it's", '100%', '%41+&=?#', 'semi;colon', ' edges ', '-rf', 'x'.repeat(255)]

test('odd names survive a write of one file, a write of several, a listing and a read', async () => {
  const [one, several] = [
    [...ODD_NAMES, 'line\nbreak', 'back\\slash', '"quoted"'],
    [...ODD_NAMES, 'back\\slash'],
  ]
  for (const name of one) await files.write(`one/${name}`, name)
  await files.write(several.map((name) => ({ path: `several/${name}`, data: name })))
  for (const [folder, names] of Object.entries({ one, several })) {
    expect((await files.list(folder)).map(({ name }) => name).sort()).toEqual(names.toSorted())
    for (const name of names) expect(await files.read(`${folder}/${name}`)).toBe(name)
  }
})

test('names that are not UTF-8 are listed and removed', async () => {
  await sh(sandbox, String.raw`mkdir -p bytes/$'\xff'; touch bytes/$'\xff/\xfe'; ln -s $'\xfe' bytes/$'\xff/link'`)
  expect((await files.list('bytes', { depth: 2 })).map(({ name, type }) => `${name} ${type}`)).toEqual([
    '\ufffd dir',
    'link symlink',
    '\ufffd file',
  ])
  await files.remove('bytes')
  expect(await files.exists('bytes')).toBe(false)
})

test('metadata is kept in extended attributes, follows a rename, and is replaced by an overwrite', async () => {
  await files.write('labelled', 'x', { metadata: { kind: 'report', empty: '' } })
  expect((await files.rename('labelled', 'moved/labelled')).metadata).toEqual({ kind: 'report', empty: '' })
  expect(await sh(sandbox, `python -c 'import os; print(os.getxattr("moved/labelled", "user.e2b.kind"))'`)).toBe(
    "b'report'",
  )
  await files.write('moved/labelled', 'y', { metadata: { other: '1' } })
  expect((await files.getInfo('moved/labelled')).metadata).toEqual({ other: '1' })
  await sh(sandbox, 'ln moved/labelled linked')
  await files.write('linked', 'z')
  expect((await files.getInfo('moved/labelled')).metadata).toBeUndefined()
})

test('10,000 files are written in one call, listed in another, and removed in a third', async () => {
  const paths = Array.from({ length: 10_000 }, (_, index) => `/home/user/many/${index % 10}/${index}`)
  const written = await files.write(paths.map((path) => ({ path, data: path })))
  expect(written.map(({ path }) => path)).toEqual(paths)
  const listed = (await files.list('many', { depth: 2 })).filter(({ type }) => type === FileType.FILE)
  expect(listed.map(({ path, size }) => `${path} ${size}`)).toEqual(
    paths.sort().map((path) => `${path} ${path.length}`),
  )
  await files.remove('many')
  expect(await files.exists('many')).toBe(false)
})

test('a path that is missing, or of the wrong kind, gets the error that clients expect', async () => {
  for (const attempt of [() => files.read('no'), () => files.list('no'), () => files.rename('no', 'new/other')])
    expect(await failure(attempt())).toBeInstanceOf(FileNotFoundError)
  expect([await files.exists('new'), await files.exists('/etc/passwd/below')]).toEqual([false, false])
  for (const attempt of [
    () => files.read('/etc'),
    () => files.write('/etc', 'x'),
    () => files.write('/etc/passwd/below', 'x'),
    () => files.write('x'.repeat(256), 'x'),
    () => files.list('/etc/passwd'),
    () => files.makeDir('/etc/passwd'),
  ])
    expect(await failure(attempt())).toBeInstanceOf(InvalidArgumentError)
  expect((await raw.call('filesystem.Filesystem/Remove', {})).body.code).toBe('invalid_argument')
  expect((await raw.send('GET', '/files?path=/etc/passwd&username=nemo')).status).toBe(401)
})
