import { afterAll, beforeAll, expect, test } from 'bun:test'
import { Sandbox } from 'e2b'
import { Server } from '../support/server.ts'
import { until } from '../support/until.ts'

const MAKE = String.raw`
set -e
rm /etc/issue; rm -r /usr/share/doc/bash /etc/skel
mkdir /etc/skel; echo new >/etc/skel/only
echo more >>/etc/debian_version; chmod 600 /etc/host.conf; mv /etc/issue.net /etc/moved
mkdir /srv/tree; cd /srv/tree
echo one >linked; ln linked other-name; ln -s linked link; ln -s $'/no/where\xff' dangling; chown -h 7:8 link
echo two >owned; chown 1234:5678 owned; chmod 6750 owned
mkdir -m 1777 sticky; mkdir -m 0 closed; mkdir -p deep/er/still; mkfifo pipe; : >empty
head -c 3000001 /dev/urandom >random
truncate -s 20M sparse; echo middle >>sparse; truncate -s 41000001 sparse
for name in $'new\nline' $'\xff\xfe' ' ' '-rf' 'é😀' 'back\slash' .wh.hidden "$(printf %255s | tr ' ' x)"; do
  echo "$name" >"./$name"
done
python3 -Sc 'import os
os.setxattr("owned", "user.bytes", bytes(range(256))); os.setxattr("deep", "user.empty", b"")
os.setxattr("empty", "user.é", b"x")'
touch -hd @1234567890.123456789 owned link deep; touch -d @-86400 empty
`

const DESCRIBE = `
import hashlib, os, stat
def describe(path):
    s = os.lstat(path)
    facts = [path, oct(s.st_mode), s.st_uid, s.st_gid, s.st_mtime_ns]
    if stat.S_ISLNK(s.st_mode):
        return print(facts, os.readlink(path))
    if stat.S_ISREG(s.st_mode):
        facts += [s.st_nlink, hashlib.md5(open(path, "rb").read()).hexdigest()]
    if not stat.S_ISFIFO(s.st_mode):
        facts += [(name.encode(), os.getxattr(path, name)) for name in sorted(os.listxattr(path))]
    print(facts)
    if stat.S_ISDIR(s.st_mode):
        for name in sorted(os.listdir(path)):
            describe(path + b"/" + name)
for path in b"/srv/tree /etc/skel /etc/moved /etc/host.conf /etc/debian_version".split():
    describe(path)
print(sorted(os.listdir("/etc")), sorted(os.listdir("/usr/share/doc")))
`

let server: Server
let sandbox: Sandbox
let original: string

const run = async (script: string, on = sandbox) =>
  (await on.commands.run(script, { user: 'root', envs: { DESCRIBE } })).stdout
const describeDisk = (on = sandbox) => run('python3 -Sc "$DESCRIBE"', on)
const bootId = () => run('cat /proc/sys/kernel/random/boot_id')

beforeAll(async () => {
  server = await Server.start('--disk-mib', '32')
  sandbox = await server.create()
  await run(MAKE)
  original = await describeDisk()
})
afterAll(() => server.close())

/** A second round saves what the first restored. */
test.each([
  ['a disk-only pause', () => sandbox.pause({ keepMemory: false }).then(() => sandbox.connect())],
  ['a connect that asks for a reboot', () => sandbox.pause().then(() => sandbox.connect({ onResume: 'reboot' }))],
])(
  '%s keeps deletions, opaque folders, owners, modes, links, attributes, holes, times and odd names',
  async (_, cycle) => {
    const before = await bootId()
    await sandbox.commands.run('exec sleep 1000', { background: true }).then((handle) => handle.disconnect())
    await cycle()
    expect(await describeDisk()).toBe(original)
    expect(await sandbox.commands.list()).toEqual([])
    expect(await bootId()).not.toBe(before)
  },
)

test('hard links are still one file after a reboot', async () => {
  await sandbox.pause({ keepMemory: false })
  await sandbox.connect()
  expect(await run('cd /srv/tree; echo more >>linked; cat other-name')).toBe('one\nmore\n')
})

test('a disk-only snapshot leaves its source running, and gives new sandboxes the files alone', async () => {
  const source = await sandbox.commands.run('read -r line; echo "$line"', { background: true, stdin: true })
  const { snapshotId } = await sandbox.createSnapshot({ mode: 'filesystem' })
  const copy = await Sandbox.create(snapshotId, server.client)
  expect(await describeDisk(copy)).toBe(await describeDisk())
  expect(await copy.commands.list()).toEqual([])
  await source.sendStdin('still here\n')
  expect((await source.wait()).stdout).toBe('still here\n')
})

test('a disk-only pause at the timeout keeps an acknowledged write', async () => {
  const brief = await server.create({ lifecycle: { onTimeout: { action: 'pause', keepMemory: false } } })
  await brief.files.write('kept', 'yes')
  await brief.setTimeout(1000)
  await until(async () => (await brief.getInfo()).state === 'paused')
  await brief.connect()
  expect(await brief.files.read('kept')).toBe('yes')
})

test('files too large to export fail the pause with the reason, and the processes run on', async () => {
  const waiting = await sandbox.commands.run(
    'truncate -s 1T huge; echo made; until [ ! -e huge ]; do sleep 0.1; done',
    {
      background: true,
    },
  )
  await until(() => waiting.stdout)
  await expect(sandbox.pause({ keepMemory: false })).rejects.toThrow('larger than twice its disk')
  await sandbox.files.remove('huge')
  expect((await waiting.wait()).exitCode).toBe(0)
})
