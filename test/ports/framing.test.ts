import { afterAll, describe, expect, test } from 'bun:test'
import { PortApp } from '../support/port-app.ts'
import { RawConnection } from '../support/raw-connection.ts'
import { Server } from '../support/server.ts'

const server = await Server.start('--workers', '1')
const app = await PortApp.create(server)
afterAll(() => server.close())

const exchange = (request: string) => RawConnection.exchange(server.url, request)

describe('ambiguous framing', () => {
  const smuggled = app.head('GET /upload/smuggled')
  test.each([
    'Content-Length: 4\r\nTransfer-Encoding: chunked',
    'Transfer-Encoding: chunked\r\nContent-Length: 4',
    'Content-Length: 4\r\nContent-Length: 5',
    'Content-Length: +5',
    'Content-Length: 5, 5',
    'Transfer-Encoding: gzip, chunked',
    'Transfer-Encoding: chunked\r\nTransfer-Encoding: chunked',
    'Transfer-Encoding: identity',
    'Transfer-Encoding : chunked',
    'X: a\r\n Transfer-Encoding: chunked',
    'X: a\nTransfer-Encoding: chunked',
    'Host: elsewhere',
  ])('a request with %j is refused, and nothing after it is served', async (lines) => {
    const answer = await exchange(`${app.head('POST /').slice(0, -2)}${lines}\r\n\r\n0\r\n\r\n${smuggled}`)
    expect(answer.match(/HTTP\/1\.1 \d+/g)).toEqual(['HTTP/1.1 400'])
    expect(await (await app.fetch('/note/smuggled')).text()).toBe('')
  })

  test('chunks in HTTP/1.0, and a target that names a host, are refused', async () => {
    const old = `${app.head('POST /', { 'transfer-encoding': 'chunked' }, '1.0')}0\r\n\r\n`
    for (const request of [old, app.head('GET http://localhost/')]) expect(await exchange(request)).toMatch(/^\S+ 400 /)
  })

  test.each([
    'HTTP/1.1 200 OK\r\nContent-Length: 5\r\nTransfer-Encoding: chunked',
    'HTTP/1.1 200 OK\r\nContent-Length: 4\r\nContent-Length: 5',
    'HTTP/1.1 200 OK\r\nContent-Length: -1',
    'HTTP/1.1 200 OK\r\nTransfer-Encoding: gzip, chunked',
    'HTTP/1.1 200 OK\r\nX: a\rContent-Length: 5',
    'HTTP/1.1 101 Unasked\r\nConnection: Upgrade\r\nUpgrade: websocket',
    'HTTP/1.1 099 Low',
    'SSH-2.0-OpenSSH',
  ])('the answer %j becomes a 502', async (head) => {
    const answer = await app.play(['send', `${head}\r\n\r\n0\r\n\r\n`])
    expect([answer.status, await answer.json()]).toMatchObject([502, { reason: 'bad_gateway' }])
  })

  test("what a server sends beyond its answer never becomes another request's", async () => {
    const answer = (body: string) => `HTTP/1.1 200 OK\r\nContent-Length: ${body.length}\r\n\r\n${body}`
    expect(await (await app.play(['send', answer('mine') + answer('stray')])).text()).toBe('mine')
    expect((await app.seen('/next', { method: 'POST' })).line).toBe('POST /next HTTP/1.1')

    await (
      await app.play(['send', answer('mine')], ['wait', 'idle'], ['send', answer('stray')], ['drain', 'idle'])
    ).text()
    await app.release('idle')
    await app.note('idle')
    expect((await app.seen('/next', { method: 'POST' })).line).toBe('POST /next HTTP/1.1')
  })
})
