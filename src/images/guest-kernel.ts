import { execFileSync } from 'node:child_process'
import { readFileSync } from 'node:fs'
import { copyFile, mkdir, readdir, writeFile } from 'node:fs/promises'
import { basename, join } from 'node:path'
import { MiB } from '../common/limits.ts'
import { GUEST_INIT, GUEST_MODULES } from '../runtimes/firecracker/guest-init.ts'
import { jailed } from '../runtimes/firecracker/jail.ts'
import { bootstrap } from './debian.ts'

export const KERNEL_PACKAGE = 'linux-image-cloud-amd64'

/** Firecracker wants the ELF file that a bzImage holds. The offsets are those of Linux's x86 boot protocol. */
function unpackKernel(bzImage: Buffer): Buffer {
  const start = (bzImage.readUInt8(0x1f1) + 1) * 512 + bzImage.readUInt32LE(0x248)
  const SIZE_TRAILER = 4
  return Bun.zstdDecompressSync(bzImage.subarray(start, start + bzImage.readUInt32LE(0x24c) - SIZE_TRAILER))
}

/** Each module's code, after those that it depends on. One that is built in has no file. */
function modulesInOrder(root: string, busybox: string): Map<string, Buffer> {
  const files = [...new Bun.Glob('usr/lib/modules/**/*.ko.xz').scanSync({ cwd: root, absolute: true })]
  const loaded = new Map<string, Buffer>()
  const add = (name: string) => {
    const file = files.find((path) => basename(path) === `${name}.ko.xz`)
    if (!file || loaded.has(name)) return
    const code = execFileSync(busybox, ['xzcat', file], { maxBuffer: 64 * MiB })
    for (const other of /\0depends=([^\0]*)/.exec(code.toString('latin1'))?.[1]?.split(',') ?? []) add(other)
    loaded.set(name, code)
  }
  for (const name of GUEST_MODULES) add(name)
  return loaded
}

/** Writes a kernel and its initramfs into the folder, from Debian's packages but for a kernel of the operator's own. */
export async function assembleKernel(root: string, folder: string, ownKernel: string | undefined): Promise<void> {
  const packages = ['busybox-static', ...(ownKernel ? [] : [KERNEL_PACKAGE])]
  await bootstrap(root, ['--variant=extract', `--include=${packages.join()}`], () => {})
  const [busybox, contents] = [join(root, 'usr/bin/busybox'), join(root, 'initramfs')]
  const kernel = join(folder, jailed.kernel)
  if (ownKernel) await copyFile(ownKernel, kernel)
  else {
    const bzImage = (await readdir(join(root, 'boot'))).find((name) => name.startsWith('vmlinuz'))
    await writeFile(kernel, unpackKernel(readFileSync(join(root, 'boot', bzImage ?? 'vmlinuz'))))
  }

  await mkdir(join(contents, 'modules'), { recursive: true })
  await copyFile(busybox, join(contents, 'busybox'))
  await writeFile(join(contents, 'init'), GUEST_INIT, { mode: 0o755 })
  for (const [index, [name, code]] of [...modulesInOrder(root, busybox)].entries()) {
    await writeFile(join(contents, 'modules', `${10 + index}-${name}.ko`), code)
  }
  const input = (await readdir(contents, { recursive: true })).sort().join('\n')
  const archive = execFileSync(busybox, ['cpio', '-o', '-H', 'newc'], {
    cwd: contents,
    input,
    maxBuffer: 256 * MiB,
    stdio: 'pipe',
  })
  await writeFile(join(folder, jailed.initramfs), archive)
}
