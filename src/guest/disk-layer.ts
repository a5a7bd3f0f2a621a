import * as fs from 'node:fs'
import { makeNode, readAttributes, setAttribute, setModified } from '../linux/file-attributes.ts'
import { O_CLOEXEC } from '../linux/libc.ts'
import { jsonIn, Kind, type Stream } from '../wire/stream.ts'
import { sendBytes } from './files/download.ts'
import { childrenOf } from './files/entries.ts'
import { writeAll } from './files/upload.ts'

// The writable layer as records: for each node a message, parents first, and then a file's bytes. Deletions are
// the overlay's own whiteouts and attributes. Hosts store the records unread; only a guest unpacks them.

/** Paths are in Latin-1, which keeps every byte. */
interface LayerNode {
  path: string
  mode: number
  uid: number
  gid: number
  modified: string
  device: number
  attributes: [name: string, base64: string][]
  target?: string
  sameAs?: string
}

const { O_APPEND, O_CREAT, O_EXCL, O_RDONLY, O_WRONLY, S_IFCHR, S_IFDIR, S_IFMT, S_IFREG } = fs.constants
const REDIRECT = 'trusted.overlay.redirect'
const OPAQUE: [string, string] = ['trusted.overlay.opaque', btoa('y')]
const bytesOf = (latin1: string) => Buffer.from(latin1, 'latin1')

export async function exportLayer(layer: string, stream: Stream): Promise<void> {
  const firstNames = new Map<string, string>()
  const visit = async (location: Buffer, top: string, more: LayerNode['attributes'] = []): Promise<void> => {
    const stats = fs.lstatSync(location, { bigint: true })
    const [path, inode] = [location.toString('latin1', top.length), `${stats.dev}:${stats.ino}`]
    if (stats.isSocket() || path === '/.berth') return
    const attributes = readAttributes(location, '')
    // Linux only notes where a renamed folder of the image came from. gVisor needs it whole, as the root shows it.
    if (attributes.some(([name]) => name === REDIRECT)) return visit(bytesOf(path), '', [OPAQUE])
    const node: LayerNode = {
      path,
      mode: Number(stats.mode),
      uid: Number(stats.uid),
      gid: Number(stats.gid),
      modified: String(stats.mtimeNs),
      device: Number(stats.rdev),
      attributes: attributes.map(([name, value]) => [name, value.toString('base64')]),
      target: stats.isSymbolicLink() ? fs.readlinkSync(location, 'latin1') : undefined,
      sameAs: firstNames.get(inode),
    }
    node.attributes.push(...more)
    if (stats.nlink > 1 && stats.isFile() && !node.sameAs) firstNames.set(inode, path)
    stream.send(node)
    await stream.writable()
    if (stats.isDirectory()) for (const child of childrenOf(location)) await visit(child, top)
    else if (stats.isFile() && !node.sameAs) {
      const fd = fs.openSync(location, O_RDONLY | O_CLOEXEC)
      await sendBytes(stream, fd, 0, Infinity).finally(() => fs.closeSync(fd))
    }
  }
  await visit(Buffer.from(layer), layer)
}

export async function importLayer(layer: string, stream: Stream): Promise<void> {
  const times: [Buffer, bigint][] = []
  const merged = new Set<string>()
  let record = await stream.next()
  while (record.kind === Kind.message) {
    const node = jsonIn(record) as LayerNode
    const location = bytesOf(layer + node.path)
    const beneath = !node.path || merged.has(node.path.slice(0, node.path.lastIndexOf('/'))) ? inImage(node) : undefined
    if (beneath?.isDirectory() && !node.attributes.some(([name]) => name === OPAQUE[0])) merged.add(node.path)
    // gVisor leaves whiteouts that hide nothing, and Linux would list those as files.
    if (!beneath && (node.mode & S_IFMT) === S_IFCHR && node.device === 0) {
      record = await stream.next()
      continue
    }
    const fd = create(node, location, layer)
    for (record = await stream.next(); record.kind === Kind.bytes; record = await stream.next()) {
      if (fd !== undefined) writeSparsely(fd, record.payload)
    }
    if (fd !== undefined) fs.closeSync(fd)
    fs.lchownSync(location, node.uid, node.gid)
    if (node.target === undefined) fs.chmodSync(location, node.mode & 0o7777)
    for (const [name, value] of node.attributes) setAttribute(location, name, Buffer.from(value, 'base64'))
    times.push([location, BigInt(node.modified)])
  }
  // Last, as filling a directory changes its time.
  for (const [location, modified] of times) setModified(location, modified)
}

/** The image is the root until the layer is mounted over it. */
const inImage = ({ path }: LayerNode) => fs.lstatSync(bytesOf(path || '/'), { throwIfNoEntry: false })

/** Returns a descriptor if the node's bytes follow. */
function create(node: LayerNode, location: Buffer, layer: string): number | undefined {
  const type = node.mode & S_IFMT
  if (node.sameAs) fs.linkSync(bytesOf(layer + node.sameAs), location)
  else if (node.target !== undefined) fs.symlinkSync(bytesOf(node.target), location)
  else if (type === S_IFREG) return fs.openSync(location, O_WRONLY | O_CREAT | O_EXCL | O_APPEND | O_CLOEXEC, 0o600)
  else if (type !== S_IFDIR) makeNode(location, node.mode, node.device)
  else if (node.path) fs.mkdirSync(location)
  return undefined
}

const PAGE = Buffer.alloc(4096)

/** Zeros stay holes, or a sparse file that fitted on the disk might not fit again. */
function writeSparsely(fd: number, bytes: Buffer): void {
  const isHole = (at: number) => PAGE.equals(bytes.subarray(at, at + PAGE.length))
  for (let start = 0, end = 0; start < bytes.length; start = end) {
    const hole = isHole(start)
    while (end < bytes.length && isHole(end) === hole) end += PAGE.length
    if (hole) fs.ftruncateSync(fd, fs.fstatSync(fd).size + end - start)
    else writeAll(fd, bytes.subarray(start, end))
  }
}
