import { describe, expect, test } from 'bun:test'
import fc from 'fast-check'
import { Policy } from '../../src/bridge/gateway/policy.ts'
import { AddressRanges, parseRange } from '../../src/common/address-ranges.ts'
import { ClosedRanges } from '../../src/worker/egress/closed-ranges.ts'
import { holds } from '../support/property.ts'

// Pure functions only: none of these addresses is ever dialled.

const numberOf = (address: string) => address.split('.').reduce((sum, part) => sum * 256 + Number(part), 0)
const addressOf = (number: number) => [24, 16, 8, 0].map((shift) => (number >>> shift) & 0xff).join('.')
const groupsOf = (address: string) =>
  [16, 0].map((shift) => ((numberOf(address) >>> shift) & 0xffff).toString(16)).join(':')

function within(range: string) {
  const [first = '', bits] = range.split('/')
  return fc.nat(2 ** (32 - Number(bits)) - 1).map((offset) => addressOf(numberOf(first) + offset))
}

describe('ranges', () => {
  test('hold the addresses that share their prefix, in either spelling', () =>
    holds(
      fc.property(fc.ipV4(), fc.nat(32), fc.nat(31), (first, bits, flipped) => {
        const other = addressOf(numberOf(first) ^ (1 << (31 - flipped)))
        for (const range of [`${first}/${bits}`, `::ffff:${first}/${96 + bits}`]) {
          for (const address of [other, `::ffff:${other}`])
            expect(new AddressRanges([range]).has(address)).toBe(flipped >= bits)
        }
      }),
    ))

  test.each([
    '010.0.0.1',
    '10.1',
    '0x7f.0.0.1',
    '1',
    '::ffff:010.0.0.1',
    '1.2.3.4/',
    '1.2.3.4/33',
    '1.2.3.4/8/8',
    'fe80::1%lo',
  ])('are not spelled %s', (text) => expect(parseRange(text)).toBeUndefined())

  test('parse from any text without throwing, to what they say', () =>
    holds(
      fc.property(fc.oneof(fc.stringMatching(/^[\d.:/fx%]{0,20}$/), fc.ipV4Extended(), fc.ipV6()), (text) => {
        const range = parseRange(text)
        expect(range && parseRange(range.join('/'))).toEqual(range)
      }),
      3000,
    ))

  test('cover everything only if they leave no gap', () =>
    holds(
      fc.property(fc.array(fc.tuple(within('0.0.0.0/0'), fc.integer({ min: 1, max: 3 }))), (parts) => {
        const ranges = new AddressRanges([...parts.map((part) => part.join('/')), '::/0'])
        const eighths = Array.from({ length: 8 }, (_, n) => `${n * 32}.0.0.0`)
        expect(ranges.coversEverything).toBe(eighths.every((address) => ranges.has(address)))
      }),
    ))
})

describe('the closed ranges', () => {
  const [OWN, OWN_SIX] = ['11.0.0.1', '2a00::1']
  const closed = (...opened: string[]) => new ClosedRanges(opened, () => [OWN, OWN_SIX])
  const closedFour = fc.oneof(
    ...['0.0.0.0/8', '10.0.0.0/8', '100.64.0.0/10', '127.0.0.0/8', '169.254.0.0/16', '172.16.0.0/12'].map(within),
    ...['192.0.0.0/24', '192.168.0.0/16', '198.18.0.0/15', '224.0.0.0/3'].map(within),
    fc.constantFrom('169.254.169.254', '100.100.100.200', '168.63.129.16', OWN),
  )

  test('hold all that is private, local or reserved, also mapped or tunnelled in IPv6', () =>
    holds(
      fc.property(closedFour, (address) => {
        const groups = groupsOf(address)
        const mapped = [`::ffff:${address}`, `::ffff:${groups}`, `::${groups}`, `::ffff:0:${groups}`]
        const tunnelled = [`64:ff9b::${groups}`, `64:ff9b:1::${groups}`, `2002:${groups}::1`, `2001:0:${groups}::1`]
        expect([address, ...mapped, ...tunnelled].filter((form) => !closed().refusal(form))).toEqual([])
      }),
    ))

  test.each(['::', '::1', 'fe80::1', 'fec0::1', 'fc00::1', 'fd00:ec2::254', 'ff02::1', '2001:db8::1', OWN_SIX])(
    'hold %s',
    (address) => expect(closed().refusal(address)).toBeString(),
  )

  test('leave public addresses open', () =>
    holds(
      fc.property(fc.oneof(within('12.0.0.0/6'), within('172.32.0.0/11'), fc.constant('2a00::2')), (address) =>
        expect(closed().refusal(address)).toBeUndefined(),
      ),
    ))

  test('open just where the operator says', () =>
    holds(
      fc.property(within('10.0.0.0/15'), (address) =>
        expect(!closed('10.1.0.0/16').refusal(address)).toBe(address.startsWith('10.1.')),
      ),
    ))

  test.each([OWN, OWN_SIX, '127.0.0.1', '0.0.0.0', '::1'])(
    'open %s, which is this machine, only by name',
    (address) => {
      expect(closed('0.0.0.0/0', '::/0').refusal(address)).toContain("Berth's own")
      expect(closed(address).refusal(address)).toBeUndefined()
    },
  )

  test("hold the cluster's other machines while they are in it, and open one only by name", () => {
    const [ranges, named] = [closed('0.0.0.0/0'), closed('12.0.0.1')]
    for (const each of [ranges, named]) each.setCluster(['12.0.0.1'])
    expect(['12.0.0.1', '::ffff:12.0.0.1'].filter((form) => !ranges.refusal(form))).toEqual([])
    expect([ranges.refusal('12.0.0.2'), named.refusal('12.0.0.1')]).toEqual([undefined, undefined])
    ranges.setCluster([])
    expect(ranges.refusal('12.0.0.1')).toBeUndefined()
  })
})

describe('a policy', () => {
  const address = fc.constantFrom('198.51.100.1', '198.51.100.2', '203.0.113.1')
  const name = fc.constantFrom('a.test', 'b.test', 'x.a.test')
  const entry = fc.oneof(address, name, fc.constantFrom('0.0.0.0/0', '198.51.100.0/24', '*.a.test', '*.test'))
  const few = <T>(each: fc.Arbitrary<T>) => fc.array(each, { maxLength: 3 })
  const lists = fc.record({ allow: few(entry), deny: few(entry), inject: few(name) })
  const destination = fc.record({ address, names: few(name), claimed: fc.option(name, { nil: undefined }) })
  const always = <T>(third: fc.Arbitrary<T>, rule: (l: Lists, to: To, third: T) => void) =>
    holds(fc.property(lists, destination, third, rule), 2000)
  type Lists = ConstructorParameters<typeof Policy>[0]
  type To = Parameters<Policy['permits']>[0]
  const permits = (given: Lists, to: To) => new Policy(given).permits(to)

  test('never permits more for a name that the guest claims', () =>
    always(name, (given, to, claimed) => {
      expect(permits(given, { ...to, claimed }) && !permits(given, { ...to, claimed: undefined })).toBe(false)
    }))

  test('never permits more for a denial, nor less for an allowance', () =>
    always(entry, (given, to, added) => {
      if (permits(given, to)) expect(permits({ ...given, allow: [...given.allow, added] }, to)).toBe(true)
      else expect(permits({ ...given, deny: [...given.deny, added] }, to)).toBe(false)
    }))

  test('permits what is allowed whatever is denied, and what is in neither list', () =>
    always(name, (given, to, real) => {
      expect(permits({ ...given, allow: [to.address] }, to)).toBe(true)
      expect(permits({ ...given, allow: [real] }, { ...to, names: [real], claimed: real })).toBe(true)
      expect(permits({ ...given, deny: [] }, to)).toBe(true)
    }))

  test('denies an address for any name that it has, and a rule for credentials opens nothing', () =>
    always(name, ({ inject }, to, real) => {
      const policy = new Policy({ allow: [], deny: [real], inject })
      expect(policy.permits({ ...to, names: [...to.names, real] })).toBe(false)
      expect([policy.permitsLookup(real), policy.favours(real)]).toEqual([false, false])
    }))
})
