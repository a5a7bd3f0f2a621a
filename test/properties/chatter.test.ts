import { expect, test } from 'bun:test'
import fc from 'fast-check'
import { limits } from '../../src/common/limits.ts'
import { Chatter } from '../../src/guest/processes/chatter.ts'
import { holds } from '../support/property.ts'

const reads = fc.array(fc.record({ bytes: fc.nat(limits.recordPayload), gap: fc.nat(4) }), { maxLength: 60 })

function after(earlier: { bytes: number; gap: number }[]) {
  const chatter = new Chatter()
  let now = 0
  const hear = (bytes: number, gap: number) => {
    now += gap
    return chatter.heard(bytes, now)
  }
  for (const { bytes, gap } of earlier) hear(bytes, gap)
  return { chatter, hear }
}

test('whatever came before, a run of small pieces earns a rest, and a silence, input or a full record never does', () =>
  holds(
    fc.property(reads, (earlier) => {
      const chatty = () => after([...earlier, ...Array(10).fill({ bytes: 2, gap: 1 })])
      expect(chatty().hear(2, 1)).toBe(true)
      expect(chatty().hear(2, 10)).toBe(false)
      expect(chatty().hear(limits.recordPayload, 0)).toBe(false)
      const { chatter, hear } = chatty()
      chatter.spokenTo()
      expect(hear(2, 0)).toBe(false)
    }),
  ))
