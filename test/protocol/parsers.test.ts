import { expect, test } from 'bun:test'
import fc from 'fast-check'
import { rangeOf } from '../../src/edge/e2b/envd/download.ts'
import { cursorOf } from '../../src/edge/e2b/fields.ts'
import { ListSandboxes } from '../../src/edge/e2b/requests.ts'
import { parseSudo } from '../../src/guest/sudo/arguments.ts'
import { inotifyEvents } from '../../src/linux/inotify.ts'

const holds = <T>(arbitrary: fc.Arbitrary<T>, check: (value: T) => void) =>
  fc.assert(fc.property(arbitrary, check), { seed: 20_270_102, numRuns: 500 })

const anyText = fc.string({ unit: 'binary' })
const word = fc.oneof(fc.string(), fc.constantFrom('--', '-', '-u', '-Eu', '-i', '--user=x', 'A=b', '-abc', ''))

test("sudo takes its own options in any spelling, and leaves the command's words alone", () => {
  const options = fc.array(fc.constantFrom(['-E'], ['-H'], ['-nS'], ['-p', 'prompt'], ['-g', 'wheel'], ['A=b']))
  const user = fc.constantFrom(['-u', 'x'], ['-ux'], ['-Hu', 'x'], ['-nHux'], ['--user', 'x'], ['--user=x'])
  holds(fc.tuple(options, user, options, fc.constantFrom([], ['--']), fc.array(word)), ([a, user, b, end, words]) => {
    const argv = ['program', ...words]
    expect(parseSudo([...a.flat(), ...user, ...b.flat(), ...end, ...argv], {})).toMatchObject({ user: 'x', argv })
  })
})

test('sudo answers any words with a tail of them to run, or with its usage', () => {
  const attempt = (words: string[]) => {
    try {
      return parseSudo(words, {})?.argv ?? []
    } catch (error) {
      return error as Error
    }
  }
  holds(fc.array(word), (words) => {
    const result = attempt(words)
    if (result instanceof Error) expect(result.message).toContain('usage: sudo')
    else expect(result).toEqual(words.slice(words.length - result.length))
  })
})

test('sudo never takes a missing user for root', () => {
  expect(() => parseSudo(['-i', '-u'], {})).toThrow('needs a value')
})

test('a range means the bytes that HTTP says, and any other header means the whole file', () => {
  const offset = fc.integer({ min: 0, max: 2 ** 45 })
  holds(fc.tuple(offset, offset), ([a, b]) => {
    expect(rangeOf(`bytes=${a}-${b}`)).toEqual(a <= b ? { start: a, end: b + 1 } : undefined)
    expect(rangeOf(`bytes=${a}-`)).toEqual({ start: a })
    expect(rangeOf(`bytes=-${b + 1}`)).toEqual({ start: -b - 1 })
  })
  holds(fc.string({ unit: fc.constantFrom(...'0019--,.e x') }), (text) => {
    if (!/^(\d+-\d*|-\d+)$/.test(text)) expect(rangeOf(`bytes=${text}`)).toBeUndefined()
  })
})

test('inotify events are read back as the kernel packs them', () => {
  const name = anyText.filter((text) => !text.includes('\0'))
  const event = fc.record({ watch: fc.integer({ min: -1 }), mask: fc.integer({ min: 0, max: 2 ** 32 - 1 }), name })
  holds(fc.array(event), (events) => {
    const packed = events.map(({ watch, mask, name }) => {
      const room = name ? 16 * Math.ceil((Buffer.byteLength(name) + 1) / 16) : 0
      const bytes = Buffer.concat([Buffer.from(Uint32Array.of(watch, mask, 7, room).buffer), Buffer.from(name)])
      return Buffer.concat([bytes], 16 + room)
    })
    expect([...inotifyEvents(Buffer.concat(packed))]).toEqual(events)
  })
})

const listQuery = (query: object) => ListSandboxes.safeParse({ state: [], ...query })

test('a list cursor names the place that it was made from, and other text is refused', () => {
  holds(fc.tuple(fc.integer({ min: 0, max: 2 ** 45 }), fc.stringMatching(/^[a-z0-9]{24}$/)), ([at, id]) => {
    expect(listQuery({ nextToken: cursorOf(at, id) }).data?.nextToken).toEqual({ at, id })
    for (const damaged of [id, `-${at}-${id}`, `${at}-`, `${at}-${id}'`, `${at}.5-${id}`])
      expect(listQuery({ nextToken: damaged }).success).toBe(false)
  })
})

test('a metadata filter is read back as the client encodes it, and other text never throws', () => {
  holds(fc.array(fc.tuple(anyText, anyText)), (pairs) => {
    const encoded = new URLSearchParams(
      pairs.map(([key, value]) => [encodeURIComponent(key), encodeURIComponent(value)]),
    )
    expect(listQuery({ metadata: `${encoded}` }).data?.metadata).toEqual(Object.fromEntries(pairs))
  })
  holds(fc.string({ unit: fc.constantFrom('%', '%25', 'ff', 'a', '=', '&') }), (metadata) => {
    expect(() => listQuery({ metadata })).not.toThrow()
  })
})
