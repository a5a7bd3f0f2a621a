import type { Socket } from 'node:net'
import { readOpening } from '../../channels/first-bytes.ts'
import { limits, SECOND } from '../../common/limits.ts'
import type { UplinkRequest } from '../../wire/egress.ts'

// Asks a proxy for a tunnel. What the far end says in the same breath as the proxy's answer stays in the socket.

type Login = { username?: string; password?: string }

export const DIAL_DEADLINE = 20 * SECOND

/** `lengthOf` tells from an answer's first bytes how long it is. */
async function ask(socket: Socket, question: Buffer, lengthOf: (bytes: Buffer) => number): Promise<Buffer> {
  socket.write(question)
  const answer = await readOpening(socket, { maxBytes: limits.headers, ms: DIAL_DEADLINE }, (bytes) => {
    const used = lengthOf(bytes)
    return used <= bytes.length ? { value: bytes.subarray(0, used), used } : undefined
  })
  if (!answer) throw new Error('the proxy did not answer')
  return answer
}

export async function throughHttp(socket: Socket, { address, port }: UplinkRequest, { username, password }: Login) {
  const lines = [`CONNECT ${address}:${port} HTTP/1.1`, `Host: ${address}:${port}`]
  if (username) lines.push(`Proxy-Authorization: Basic ${Buffer.from(`${username}:${password}`).toString('base64')}`)
  const answer = await ask(socket, Buffer.from(`${lines.join('\r\n')}\r\n\r\n`), (bytes) =>
    bytes.includes('\r\n\r\n') ? bytes.indexOf('\r\n\r\n') + 4 : Infinity,
  )
  const status = /^HTTP\/1\.[01] (\d{3})/.exec(answer.toString('latin1'))?.[1]
  if (status?.[0] !== '2') throw new Error(`the proxy answered ${status ?? 'in something other than HTTP'}`)
}

const [SOCKS, CONNECT, LOGIN_VERSION, SUCCESS] = [5, 1, 1, 0]
const [NO_LOGIN, PASSWORD] = [0, 2]
const [IPV4, IPV6] = [1, 4]

const counted = (bytes: ArrayLike<number>) => [bytes.length, ...Array.from(bytes)]

/** RFC 1928, with the login of RFC 1929. */
export async function throughSocks(socket: Socket, { address, port }: UplinkRequest, login: Login) {
  const methods = login.username ? [NO_LOGIN, PASSWORD] : [NO_LOGIN]
  const [version, method = -1] = await ask(socket, Buffer.of(SOCKS, ...counted(methods)), () => 2)
  if (version !== SOCKS || !methods.includes(method)) throw new Error('the proxy wants a login, or is not SOCKS5')
  if (method === PASSWORD) {
    const fields = [login.username, login.password].flatMap((text) => counted(Buffer.from(text ?? '')))
    const [, status] = await ask(socket, Buffer.of(LOGIN_VERSION, ...fields), () => 2)
    if (status !== SUCCESS) throw new Error('the proxy refused the login')
  }
  const request = Buffer.of(SOCKS, CONNECT, 0, IPV4, ...address.split('.').map(Number), port >> 8, port & 0xff)
  const [, status] = await ask(
    socket,
    request,
    ([, , , kind, nameLength = Infinity]) => 6 + (kind === IPV4 ? 4 : kind === IPV6 ? 16 : 1 + nameLength),
  )
  if (status !== SUCCESS) throw new Error(`the proxy answered ${status}`)
}
