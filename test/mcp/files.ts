import { expect, test } from 'bun:test'
import type { Rig } from './mcp.test.ts'

export function files({ agent, sandbox, run }: Rig) {
  const write = (path: string, content: string, encoding?: string) =>
    agent.ask('write_file', { sandbox, path, content, encoding })
  const read = (path: string, more = {}) => agent.call('read_file', { sandbox, path, ...more })

  test('following the notes reads a long file exactly, though pages end inside characters', async () => {
    const content = 'a€😀'.repeat(4095) + '😀€'.repeat(9000)
    expect(await write('long/file', `.${content}`)).toBe('Wrote 95761 bytes to /home/user/long/file.')
    const pages = []
    for (let offset = 0; !Number.isNaN(offset); ) {
      const [page, note = ''] = (await read('long/file', { offset })).texts
      pages.push(page)
      offset = Number(/Read on with offset (\d+)/.exec(note)?.[1])
    }
    expect([pages.length, pages.join('')]).toEqual([3, `.${content}`])
    expect((await read('long/file', { offset: -2 })).texts[0]).toBe('€')
    expect((await read('long/file', { offset: 100_000 })).text).toBe('[The file ends at offset 95761.]')
  })

  test('a binary file is never passed off as text, and an image comes back as one', async () => {
    await write('binary', '/wAB', 'base64')
    expect(await read('binary')).toMatchObject({ isError: true, text: expect.stringContaining('"base64"') })
    expect((await read('binary', { encoding: 'base64' })).text).toBe('/wAB')
    const data = btoa('\x89PNG\r\n\x1a\nand the rest of it')
    await write('picture', data, 'base64')
    expect((await read('picture')).content).toEqual([{ type: 'image', mimeType: 'image/png', data }])
    const bad = { sandbox, path: 'binary', content: 'not base64!', encoding: 'base64' }
    expect(await agent.refusal('write_file', bad)).toContain('not valid base64')
  })

  test('files with no size are read too, and what is no file is named', async () => {
    await write('empty', '')
    expect((await read('empty')).text).toBe('[The file is empty.]')
    expect((await read('/proc/meminfo', { offset: 3 })).text).toStartWith('Total:')
    expect(await agent.refusal('read_file', { sandbox, path: '/etc' })).toContain('is a directory')
    expect(await agent.refusal('read_file', { sandbox, path: 'absent' })).toContain('absent')
  })

  test('a listing shows folders, sizes and links, one to a line', async () => {
    await run(String.raw`mkdir -p tree/a && cd tree && echo hi >a/b && ln -s a/b link && touch $'two\nlines'`)
    expect(await agent.ask('list_files', { sandbox, path: 'tree', depth: 2 })).toMatch(
      /^\/home\/user\/tree:\na\/\na\/b \(3 bytes\)\nlink -> \S*a\/b\n"two\\nlines" \(0 bytes\)\n$/,
    )
  })
}
