import { expect, test } from 'bun:test'
import { mkdirSync, readdirSync, readFileSync, statSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { expectRefusal, folder, json, output, sandbox, server } from './fixture.ts'

const TREE = `mkdir -p tree/empty tree/locked "tree/$(printf 'long%.0s' {1..50})" && cd tree
  head -c 3000000 /dev/urandom > big; : > -n; echo é > 'é 漢:字'; echo x > locked/file; echo y > run
  chmod 751 run; chmod 600 big; chmod 555 locked; touch -d 2020-02-02 run
  ln -s run near; ln -s /etc/hostname far; ln -s ../nowhere dangling`
const LISTING = `find . -printf '%p %y %m %l\\n' | LC_ALL=C sort; stat -c %Y run`

export function copying() {
  test('a folder goes there and back with its bytes, names, modes, times and links', async () => {
    const before = await output(`${TREE}; ${LISTING}`)
    expect(await json('berth cp --json tree $id:work/renamed')).toEqual({ files: 8 })
    expect((await sandbox.commands.run(LISTING, { cwd: 'work/renamed' })).stdout).toBe(before)
    const back = `mkdir back; berth cp $id:~/work/renamed back; diff -r --no-dereference tree back/renamed && cd back/renamed`
    expect(await output(`${back} && ${LISTING}`)).toBe(before)
  })

  test('a file goes into a folder or takes a new name, and FOLDER/. gives its contents', async () => {
    await output('mkdir few; echo one > few/a; berth cp few/a $id:/tmp; berth cp few/. $id:/tmp/few')
    expect([await sandbox.files.read('/tmp/a'), await sandbox.files.read('/tmp/few/a')]).toEqual(['one\n', 'one\n'])
    await sandbox.commands.run('cd /tmp/few; ln a b; chmod 4755 a')
    await output('echo old > named; berth cp $id:/tmp/a named; berth cp $id:/tmp/few/. contents')
    expect(await output('cat named contents/a contents/b')).toBe('one\none\none\n')
    expect(statSync(join(folder, 'contents/a')).mode).toBe(0o100755)
  })

  test('says what is wrong with either side', async () => {
    await output('mkdir wrong; cd wrong; head -c 3000000 /dev/zero > file; ln -s file link')
    await Promise.all([
      expectRefusal('berth cp a b', 1, /exactly one side/),
      expectRefusal('berth cp absent $id:', 1, /there is no absent on this machine/),
      expectRefusal('berth cp $id:absent wrong/', 1, /in the sandbox: .*absent.*No such file/),
      expectRefusal('berth cp wrong/file $id:/etc/', 1, /Permission denied\n.*--user root/),
      expectRefusal('berth cp wrong $id:.profile', 1, /a folder cannot replace it/),
      expectRefusal('berth cp $id:/etc/passwd wrong/link', 1, /is a symbolic link/),
    ])
    expect(readdirSync(join(folder, 'wrong')).sort()).toEqual(['file', 'link'])
  })

  test('a sandbox whose tar lies writes nothing outside the destination', async () => {
    const outside = join(folder, 'outside')
    mkdirSync(outside)
    writeFileSync(join(outside, 'file'), 'mine')
    const hostile = await server.create()
    const [root, link] = ['d,5,', `d/link,2,${outside}`]
    // Each entry is a name, a tar type and a link's target.
    const archives = {
      dots: [root, 'd/../../outside/file,0,'],
      absolute: [root, `${outside}/file,0,`],
      sibling: [root, 'outside/file,0,'],
      throughLink: [root, link, 'd/link/file,0,'],
      folderOverLink: [root, link, 'd/link,5,', 'd/link/file,0,'],
      linkOverFolder: [root, 'd/link,5,', link, 'd/link/file,0,'],
      rootIsLink: [`d,2,${outside}`, 'd/file,0,'],
      hardLink: [root, link, 'd/hard,1,d/link/file', 'd/hard,0,'],
      overLink: [root, `d/file,2,${outside}/file`, 'd/file,0,', '../stop,0,'],
    }
    const pack = `import io, json, os, sys, tarfile
for case, entries in json.loads(sys.argv[1]).items():
    os.makedirs(case)
    with tarfile.open(case + "/archive", "w") as archive:
        for entry in entries:
            info = tarfile.TarInfo()
            info.name, kind, info.linkname = entry.split(",")
            info.type, info.size = kind.encode(), 6 * (kind == "0")
            archive.addfile(info, io.BytesIO(b"theirs"))`
    await hostile.files.write('pack.py', pack)
    await hostile.files.write('/usr/local/bin/tar', '#!/bin/sh\nexec cat archive\n')
    await hostile.commands.run(`chmod +x /usr/local/bin/tar; python3 pack.py '${JSON.stringify(archives)}'`)
    const copy = (name: string) => `berth cp ${hostile.sandboxId}:${name}/d victim-${name}`
    await Promise.all(Object.keys(archives).map((name) => expectRefusal(copy(name), 1, /lead outside|cannot replace/)))
    expect([readdirSync(outside), readFileSync(join(outside, 'file'), 'utf8')]).toEqual([['file'], 'mine'])
    await hostile.kill()
  })
}
