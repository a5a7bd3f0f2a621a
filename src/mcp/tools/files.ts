import { posix } from 'node:path'
import { z } from 'zod'
import { partOfBody } from '../../client/body.ts'
import type { FileEntry } from '../../client/sandbox.ts'
import { BerthError } from '../../common/errors.ts'
import { KiB } from '../../common/limits.ts'
import { characterStart, IMAGE_BYTES, isText, Output, SHOWN } from '../output.ts'
import { effects, enter, sandboxId, text, tool } from '../tool.ts'

const path = z.string().min(1).describe('Absolute, or relative to the home folder.')
const encoding = z.enum(['utf8', 'base64']).default('utf8')

/** The first bytes of each kind of image that models can see. */
const IMAGES = Object.entries({
  'image/png': /^\x89PNG\r\n/,
  'image/jpeg': /^\xff\xd8\xff/,
  'image/gif': /^GIF8[79]a/,
  'image/webp': /^RIFF.{4}WEBP/s,
})
/** Beyond its first byte, a character has at most this many. */
const OVERHANG = 3
const LARGEST_OFFSET = 2 ** 48

export const read_file = tool({
  title: 'Read a file',
  description:
    `Reads up to ${SHOWN / KiB} KiB of a file in a sandbox, and says how to go on if there is more. ` +
    'PNG, JPEG, GIF and WebP files come back as images.',
  inputSchema: z.strictObject({
    sandbox: sandboxId,
    path,
    offset: z
      .int()
      .min(-LARGEST_OFFSET)
      .max(LARGEST_OFFSET)
      .default(0)
      .describe('The first byte. A negative one counts from the end.'),
    encoding: encoding.describe('base64 gives the exact bytes of a binary file.'),
  }),
  annotations: effects.reads,
  async run({ sandbox: id, path, offset, encoding }, call) {
    const sandbox = await enter(call, id)
    const read = async (start: number, length: number) => {
      const headers = { range: `bytes=${start}-${start + length - 1}` }
      const response = await sandbox.read(path, { headers, signal: call.signal })
      // An empty file, or one under /proc, has no size and is sent whole.
      const size = Number(response.headers.get('content-range')?.split('/')[1] ?? Infinity)
      return { size, bytes: Buffer.from(await partOfBody(response, length, size === Infinity ? start : 0)) }
    }
    const { size, bytes: magic } = await read(0, 12)
    const [mimeType] = IMAGES.find(([, pattern]) => pattern.test(magic.toString('latin1'))) ?? []
    if (mimeType && encoding === 'utf8') {
      if (size > IMAGE_BYTES)
        throw new BerthError('too_large', `the image has ${size} bytes; scale it down to ${IMAGE_BYTES} to see it.`)
      return { content: [{ type: 'image', mimeType, data: (await read(0, size)).bytes.toString('base64') }] }
    }

    const wanted = offset >= 0 ? offset : size === Infinity ? 0 : Math.max(0, size + offset)
    if (wanted >= size) return `[The file ends at offset ${size}.]`
    const base = Math.max(0, wanted - OVERHANG)
    const { bytes } = await read(base, wanted - base + SHOWN + 1)
    const align = (at: number) => (encoding === 'utf8' ? characterStart(bytes, at) : at)
    const [from, to] = [align(wanted - base), align(Math.min(bytes.length, wanted - base + SHOWN))]
    const part = bytes.subarray(from, to)
    if (part.length === 0) return wanted === 0 ? '[The file is empty.]' : `[The file ends before offset ${wanted}.]`
    const total = size === Infinity ? '' : ` of ${size}`
    const range = `bytes ${base + from} to ${base + to}${total}`
    if (encoding === 'utf8' && !isText(part)) {
      const advice = 'Read it with encoding "base64", or examine it with run_command.'
      throw new BerthError('unsupported_media', `${path} is not UTF-8 text (${range}). ${advice}`)
    }
    const next = to < bytes.length ? `Read on with offset ${base + to}.` : 'That is the end.'
    const isWhole = base + from === 0 && to === bytes.length
    return { content: [text(part.toString(encoding)), ...(isWhole ? [] : [text(`[Those are ${range}. ${next}]`)])] }
  },
})

export const write_file = tool({
  title: 'Write a file',
  description: 'Creates or replaces a file in a sandbox, with the folders above it.',
  inputSchema: z
    .strictObject({
      sandbox: sandboxId,
      path,
      content: z.string(),
      encoding: encoding.describe('How content is written. Use base64 for a binary file.'),
    })
    .refine(
      ({ content, encoding }) => encoding === 'utf8' || z.base64().safeParse(content.replace(/\s/g, '')).success,
      {
        path: ['content'],
        error: 'is not valid base64',
      },
    ),
  annotations: effects.replaces,
  async run({ sandbox: id, path, content, encoding }, call) {
    const bytes = Buffer.from(content, encoding)
    return `Wrote ${bytes.length} bytes to ${await (await enter(call, id)).write(path, bytes, call.signal)}.`
  },
})

function entryLine({ path, type, size, symlinkTarget }: FileEntry, folder: string): string {
  // A name can hold a line break, and so pass for two entries.
  const plain = (name: string) => (/\p{Cc}/u.test(name) ? JSON.stringify(name) : name)
  const name = plain(posix.relative(folder, path))
  if (symlinkTarget !== undefined) return `${name} -> ${plain(symlinkTarget)}`
  return type === 'FILE_TYPE_DIRECTORY' ? `${name}/` : `${name} (${size} bytes)`
}

export const list_files = tool({
  title: 'List files',
  description: 'Lists a folder in a sandbox, with the size of each file. To search, use find or grep with run_command.',
  inputSchema: z.strictObject({
    sandbox: sandboxId,
    path: path.default('.'),
    depth: z.int().min(1).max(4).default(1).describe('How many levels of folders to show.'),
  }),
  annotations: effects.reads,
  async run({ sandbox: id, path, depth }, call) {
    const sandbox = await enter(call, id)
    const entries = await sandbox.list(path, depth)
    if (!entries[0]) return '[The folder is empty.]'
    const [folder, output] = [posix.dirname(entries[0].path), new Output()]
    output.addLine(`${folder}:`)
    for (const entry of entries) output.addLine(entryLine(entry, folder))
    return output.show(sandbox)
  },
})
