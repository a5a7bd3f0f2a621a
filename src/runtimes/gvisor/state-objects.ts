// Just enough of a reader of gVisor's saved object graphs to find the fields of a few types. Numbers are varints, a graph
// is a count and then type definitions and numbered objects, and each value is a tag and a body.

const [NIL, REF, STRING, SLICE, ARRAY, MAP, STRUCT, NO_FIELDS, FIELDS, INTERFACE] = [5, 6, 7, 8, 9, 10, 11, 12, 13, 14]
const [COMPLEX_64, COMPLEX_128, TYPE] = [15, 16, 17]
const [SPEC_ID, SPEC_ARRAY, SPEC_MAP, SPEC_NIL] = [0, 2, 4, 5]
/** The last byte of a ten-byte header holds only the bit that marks a graph. */
const GRAPH_HEADER_BYTES = 10

export interface Struct {
  type: string
  /** The number of the object that it is, or is part of. */
  object: number
  /** Where each field's value lies. One that is zero has none. */
  fields: Map<string, number>
  /** For the key of a map of pointers, the number of the object that it leads to. */
  leadsTo?: number
}

/** Every struct of those types. Throws if the bytes are not such graphs. */
export function findStructs(bytes: Buffer, typeNames: string[]): Struct[] {
  const found: Struct[] = []
  const wanted = new Map<number, { name: string; fields: string[] }>()
  let at = 0
  let types = 0
  let object = 0
  let key: Struct | undefined

  function number(maxBytes = 10): number {
    for (let value = 0, index = 0; ; index++) {
      const byte = bytes[at++]
      if (byte === undefined) throw new RangeError('the state ends in the middle of a value')
      if (index < maxBytes) value += (byte & 0x7f) * 128 ** index
      if (byte < 0x80) return value
    }
  }

  function string(): string {
    const length = number()
    at += length
    return bytes.toString('latin1', at - length, at)
  }

  function typeSpec(): void {
    const kind = number()
    if (kind === SPEC_ID || kind === SPEC_ARRAY) number()
    if (kind === SPEC_MAP) typeSpec()
    if (kind !== SPEC_ID && kind !== SPEC_NIL) typeSpec()
  }

  function reference(): void {
    const target = number()
    if (key) key.leadsTo = target
    const steps = number()
    for (let step = 0; step < steps; step++) {
      // Zigzag: an odd number is minus the length of a field's name.
      const index = number()
      if (index % 2 === 1) at += (index + 1) / 2
    }
    if (steps > 0) typeSpec()
  }

  /** Only the first row of an array or map is tagged. */
  function rows(width: number): void {
    const tags: number[] = []
    for (let left = number() * width, index = 0; index < left; index++) {
      if (index < width) tags.push(number())
      const tag = tags[index % width] as number
      const own = tag === STRUCT ? struct() : void body(tag)
      key = width === 2 && index % 2 === 0 && (tags[1] ?? bytes[at]) === REF ? own : undefined
    }
  }

  function struct(): Struct | undefined {
    const type = wanted.get(number())
    const own = type && { type: type.name, object, fields: new Map<string, number>() }
    const layout = number()
    const count = layout === FIELDS ? number() : 0
    if (layout !== FIELDS) body(layout)
    for (let index = 0; index < count; index++) {
      const tag = number()
      if (own && tag !== NIL) own.fields.set(type.fields[index] as string, at)
      body(tag)
    }
    if (own) found.push(own)
    return own
  }

  function body(tag: number): void {
    if (tag < NIL) number()
    else if (tag === STRUCT) struct()
    else if (tag === STRING) string()
    else if (tag === ARRAY || tag === MAP) rows(tag === MAP ? 2 : 1)
    else if (tag === INTERFACE) {
      typeSpec()
      body(number())
    } else if (tag === SLICE || tag === COMPLEX_64 || tag === COMPLEX_128) {
      number()
      number()
    } else if (tag !== REF && tag !== NIL && tag !== NO_FIELDS) throw new RangeError(`unknown tag ${tag}`)
    if (tag === REF || tag === SLICE) reference()
  }

  function defineType(): void {
    const name = string()
    const fields = Array.from({ length: number() }, string)
    types++
    if (typeNames.includes(name)) wanted.set(types, { name, fields })
  }

  while (at < bytes.length) {
    types = 0
    wanted.clear()
    for (let objects = number(GRAPH_HEADER_BYTES - 1); objects > 0; ) {
      if (number() === TYPE) defineType()
      else {
        object = number()
        body(number())
        objects--
      }
    }
  }
  return found
}
