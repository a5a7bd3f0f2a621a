import { afterAll, describe, expect, test } from 'bun:test'
import { type EventEmitter, once } from 'node:events'
import { readFileSync, rmSync } from 'node:fs'
import type { IncomingMessage, ServerResponse } from 'node:http'
import { connect } from 'node:http2'
import type { AddressInfo } from 'node:net'
import type { Duplex } from 'node:stream'
import { text } from 'node:stream/consumers'
import { connect as connectTls } from 'node:tls'
import { switchingTo } from '../../src/channels/http-forward.ts'
import { SECOND } from '../../src/common/limits.ts'
import { createHttpServer } from '../../src/edge/http-server.ts'
import { RawConnection } from '../support/raw-connection.ts'
import { until } from '../support/until.ts'
import { localhostCertificate } from './certificate.ts'

const { folder, pair } = await localhostCertificate()
rmSync(folder, { recursive: true })

/** The edge's server with little patience. It echoes a body once it is whole, and whatever follows an upgrade. */
async function start(scheme: 'http' | 'https') {
  const server = createHttpServer(scheme === 'https' ? pair : undefined, { headers: 2 * SECOND, idle: SECOND })
  const events: EventEmitter = server
  events.on('request', async (request: IncomingMessage, response: ServerResponse) =>
    response.end(await text(request).catch(() => '')),
  )
  events.on('upgrade', (_, client: Duplex) =>
    client
      .on('error', () => {})
      .pipe(client)
      .write(switchingTo('tcp')),
  )
  await once(server.listen(0, '127.0.0.1'), 'listening')
  afterAll(() => void server.close())
  return `${scheme}://localhost:${(server.address() as AddressInfo).port}`
}
const [plain, secure] = [await start('http'), await start('https')]

const UNFINISHED = 'POST / HTTP/1.1\r\nHost: localhost\r\n'

/** Lasts longer than either timeout, by the server's own clock. */
const outlastPatience = (url: string) => RawConnection.exchange(url, UNFINISHED)

/** Of the server's end of a connection, by the kernel's table. Undefined unless its timer is the keepalive's. */
function secondsToKeepalive({ socket }: RawConnection): number | undefined {
  const [server, client] = [socket.remotePort, socket.localPort].map((port) => port?.toString(16).padStart(4, '0'))
  const row = new RegExp(`:${server} \\w+:${client} 01 \\S+ 02:(\\w+)`, 'i')
  const hundredths = row.exec(readFileSync('/proc/self/net/tcp', 'utf8'))?.[1]
  return hundredths ? Number.parseInt(hundredths, 16) / 100 : undefined
}

describe.each([
  ['without TLS', plain],
  ['with TLS', secure],
])('HTTP/1.1 %s', (_, url) => {
  test.concurrent('a client that says nothing gets 408, and is hung up on', async () => {
    expect(await RawConnection.exchange(url, '')).toStartWith('HTTP/1.1 408 ')
  })

  test.concurrent('headers that keep coming and never end get 408', async () => {
    using client = new RawConnection(url, UNFINISHED)
    await until(() => client.text || client.ending || client.send('more: 1\r\n'))
    expect(client.text).toStartWith('HTTP/1.1 408 ')
  })

  test.concurrent('a connection that is idle after its answer is closed', async () => {
    expect((await RawConnection.exchange(url, `${UNFINISHED}\r\n`)).match(/HTTP\/1\.1 \d+/g)).toEqual(['HTTP/1.1 200'])
  })

  test.concurrent('a slow request and a silent upgrade may take longer, even on a connection used before', async () => {
    using slow = new RawConnection(url, `${UNFINISHED}\r\n`)
    using upgraded = new RawConnection(url, `${UNFINISHED}\r\n`)
    await Promise.all([slow.head(), upgraded.head()])
    slow.send(`${UNFINISHED}Content-Length: 4\r\n\r\n`)
    upgraded.send('GET / HTTP/1.1\r\nHost: localhost\r\nConnection: Upgrade\r\nUpgrade: tcp\r\n\r\n')
    await outlastPatience(url)
    for (const client of [slow, upgraded]) client.send('late')
    expect(await slow.through('late')).toStartWith('HTTP/1.1 200 ')
    expect(await upgraded.through('late')).toStartWith('HTTP/1.1 101 ')
  })

  test.concurrent('the kernel probes a silent client within a minute', async () => {
    using client = new RawConnection(url, `${UNFINISHED}Expect: 100-continue\r\nContent-Length: 1\r\n\r\n`)
    await client.head()
    expect(await until(() => secondsToKeepalive(client))).toBeLessThanOrEqual(60)
  })
})

test.concurrent('a client that never starts its TLS handshake is hung up on', async () => {
  expect(await RawConnection.exchange(secure.replace('https', 'http'), '')).toBe('')
})

describe('HTTP/2', () => {
  const PREFACE = 'PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0'
  const UNFINISHED_HEADERS = '\0\0\x01\x01\x01\0\0\0\x01\x82'

  test.concurrent.each([
    ['says nothing', ''],
    ['asks for nothing', PREFACE],
    ['never ends its headers', PREFACE + UNFINISHED_HEADERS],
  ])('a client that %s is hung up on', async (_, bytes) => {
    const socket = connectTls({ host: 'localhost', port: Number(new URL(secure).port), ALPNProtocols: ['h2'] })
    await once(socket, 'secureConnect')
    expect(socket.alpnProtocol).toBe('h2')
    socket
      .on('error', () => {})
      .resume()
      .write(bytes, 'latin1')
    await until(() => socket.destroyed)
  })

  test.concurrent('a slow request may take longer, and its connection is closed once it is idle', async () => {
    const session = connect(secure)
    const [slow, quick] = [session.request({ ':method': 'POST' }), session.request({ ':method': 'POST' })]
    expect(await text(quick.end('soon'))).toBe('soon')
    await outlastPatience(secure)
    expect(await text(slow.end('late'))).toBe('late')
    await until(() => session.destroyed)
  })
})
