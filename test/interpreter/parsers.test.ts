import { expect, test } from 'bun:test'
import fc from 'fast-check'
import { END_MARK, markParser } from '../../src/guest/interpreter/piped-cells.ts'
import { encodeMessage, handshake, type Message, messageParser } from '../../src/guest/interpreter/zmtp.ts'
import { holds } from '../support/property.ts'

const sizes = fc.array(fc.integer({ min: 1, max: 40 }), { minLength: 1 })

function* cuts(length: number, sizes: number[]): Generator<[number, number]> {
  for (let [at, turn] = [0, 0]; at < length; at += sizes[turn++ % sizes.length])
    yield [at, at + sizes[turn % sizes.length]]
}

function parseZmtp(messages: Buffer[][], limit: number, sizes: number[]): (Message | 'ready')[] {
  const bytes = Buffer.concat([handshake('XPUB'), ...messages.map(encodeMessage)])
  const seen: (Message | 'ready')[] = []
  const push = messageParser(
    limit,
    () => seen.push('ready'),
    (message) => seen.push(message),
  )
  for (const cut of cuts(bytes.length, sizes)) push(bytes.subarray(...cut))
  return seen
}

test('ZMTP messages arrive whole, wherever the bytes are cut', () => {
  const part = fc.tuple(fc.constantFrom(0, 1, 7, 255, 256, 700), fc.nat(255)).map((each) => Buffer.alloc(...each))
  holds(
    fc.property(fc.array(fc.array(part, { minLength: 1 })), sizes, (messages, sizes) => {
      expect(parseZmtp(messages, Infinity, sizes)).toEqual(['ready', ...messages])
    }),
    200,
  )
})

test('a ZMTP message loses only the parts that take it over the limit', () => {
  const [small, large] = [Buffer.alloc(10, 1), Buffer.alloc(300, 2)]
  expect(parseZmtp([[large, large, small], [large]], 400, [7])).toEqual(['ready', [large, undefined, small], [large]])
})

test("a cell's end is found wherever the text is cut, and text that only starts like it is kept", () => {
  const text = fc.string({ unit: fc.constantFrom('a', '\n', '\x1e', END_MARK.slice(0, -1)) })
  holds(
    fc.property(fc.array(fc.tuple(text, fc.string())), sizes, (cells, sizes) => {
      const stream = cells.map(([text, outcome], cell) => `${text}${END_MARK}${cell} ${outcome}\n`).join('')
      const seen: [string, string | undefined][] = []
      let printed = ''
      const push = markParser(
        (text) => (printed += text),
        (cell, outcome) => ([seen[cell], printed] = [[printed, outcome], '']),
      )
      for (const cut of cuts(stream.length, sizes)) push(stream.slice(...cut))
      expect(seen).toEqual(cells)
    }),
  )
})
