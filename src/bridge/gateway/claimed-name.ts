import { toHostName } from '../../wire/egress.ts'

/** What a connection's first bytes say of where it is going. It is only ever a claim. */
export interface Claim {
  name: string | undefined
  isTls: boolean
}

const TLS_HANDSHAKE = 0x16
const RECORD_HEADER = 5
const SERVER_NAME_EXTENSION = 0

/** Undefined if more bytes are needed. */
export function claimIn(bytes: Buffer): Claim | undefined {
  if (bytes[0] === TLS_HANDSHAKE) {
    const hello = clientHello(bytes)
    return hello && { name: toHostName(serverName(hello)), isTls: true }
  }
  const text = bytes.toString('latin1')
  if (!/^[A-Z]{0,10}$|^[A-Z]{3,10} ($|[/*])/.test(text)) return { name: undefined, isTls: false }
  const end = text.search(/\n\r?\n/)
  if (end < 0) return undefined
  const host = /\nhost:[ \t]*([^\s:]*)/i.exec(text.slice(0, end))?.[1]
  return { name: toHostName(host ?? ''), isTls: false }
}

/** The first handshake message, which may span records. */
function clientHello(bytes: Buffer): Buffer | undefined {
  const parts: Buffer[] = []
  for (let at = 0; at + RECORD_HEADER <= bytes.length; ) {
    const end = at + RECORD_HEADER + bytes.readUInt16BE(at + 3)
    parts.push(bytes.subarray(at + RECORD_HEADER, end))
    at = end
  }
  const message = Buffer.concat(parts)
  const length = message.length < 4 ? Infinity : 4 + message.readUIntBE(1, 3)
  return message.length < length ? undefined : message.subarray(4, length)
}

function serverName(hello: Buffer): string {
  try {
    // Past the version and random bytes, the session ID, the cipher suites and the compression methods.
    let at = 34
    for (const lengthBytes of [1, 2, 1]) at += lengthBytes + hello.readUIntBE(at, lengthBytes)
    for (at += 2; ; at += 4 + hello.readUInt16BE(at + 2)) {
      if (hello.readUInt16BE(at) === SERVER_NAME_EXTENSION)
        return hello.toString('latin1', at + 9, at + 9 + hello.readUInt16BE(at + 7))
    }
  } catch {
    return ''
  }
}
