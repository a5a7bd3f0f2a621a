import { afterAll, describe, expect, test } from 'bun:test'
import { X509Certificate } from 'node:crypto'
import { once } from 'node:events'
import { appendFileSync, rmSync, unwatchFile, writeFileSync } from 'node:fs'
import { connect } from 'node:http2'
import { join } from 'node:path'
import type { connect as connectTls } from 'node:tls'
import { watchTlsFiles } from '../../src/cli/tls-files.ts'
import { run } from '../../src/common/run.ts'
import { sha256 } from '../support/envd.ts'
import { hashOfBytes, PortApp, script } from '../support/port-app.ts'
import { RawConnection } from '../support/raw-connection.ts'
import { BERTH, Server } from '../support/server.ts'
import { until } from '../support/until.ts'
import { localhostCertificate } from './certificate.ts'

const { folder, paths, pair, issue } = await localhostCertificate()
const server = await Server.start(
  ...['--workers', '1', '--host', 'localhost', '--tls-cert', paths.cert, '--tls-key', paths.key],
)
const app = await PortApp.create(server)
const session = connect(server.url)
afterAll(async () => {
  session.destroy()
  await server.close()
  rmSync(folder, { recursive: true })
})

describe('HTTP/1.1 over TLS', () => {
  test("E2B's client runs commands and transfers files", async () => {
    const output = await run([
      ...[
        'env',
        `NODE_EXTRA_CA_CERTS=${paths.ca}`,
        'sh',
        '-c',
        'set -e; . "$0"; exec "$@"',
        join(server.dataDir, 'env'),
      ],
      ...[process.env.CLIENT_RUNTIME ?? process.execPath, join(import.meta.dir, 'quick-start.mjs')],
    ])
    expect(output).toEqual(['typed', 'exit code 7', 'the file came back whole', 'the sandbox is gone'])
  })

  test("a port's large answer arrives whole, and large headers pass", async () => {
    expect(sha256(await (await app.fetch('/bytes/8')).bytes())).toBe(hashOfBytes(8))
    const big = 'x'.repeat(40_000)
    expect((await app.seen('/', { headers: { big } })).headers.join()).toContain(big)
  })

  test('ambiguous framing is refused', async () => {
    for (const headers of [
      { 'content-length': 5, 'transfer-encoding': 'chunked' },
      { 'transfer-encoding': 'gzip, chunked' },
    ]) {
      const answer = await RawConnection.exchange(
        server.url,
        `${app.head('POST /', headers)}0\r\n\r\n${app.head('GET /')}`,
      )
      expect(answer.match(/HTTP\/1\.1 \d+/g)).toEqual(['HTTP/1.1 400'])
    }
  })

  test('a tunnel can be half closed', async () => {
    using tunnel = await app.tunnel()
    tunnel.send(app.head('GET /', script(['drain', 'half'], ['send', 'last words'], ['close', null])))
    tunnel.socket.end('first')
    await tunnel.ended()
    expect([tunnel.text, await app.note('half', 'open')]).toEqual(['last words', 'ended after first'])
  })
})

describe('certificate files', () => {
  async function servedSerial(): Promise<string> {
    using client = new RawConnection(server.url)
    await once(client.socket, 'secureConnect')
    return (client.socket as ReturnType<typeof connectTls>).getPeerCertificate().serialNumber
  }
  const serialOf = ({ cert }: { cert: string }) => new X509Certificate(cert).serialNumber

  test('a half-replaced pair leaves the old in use; a whole one is served, and open streams go on', async () => {
    const [{ socket, received }, renewed] = [await app.webSocket(), await issue()]
    writeFileSync(paths.cert, renewed.cert)
    await until(() => server.output.includes('Keeping the old certificate'))
    expect(await servedSerial()).toBe(serialOf(pair))
    writeFileSync(paths.key, renewed.key)
    await until(async () => (await servedSerial()) === serialOf(renewed))

    socket.send('still here')
    expect(String(await until(() => received[0]))).toBe('still here')
    socket.close()
    const later = connect(server.url)
    for (const one of [session, later])
      expect(await once(one.request({ ':path': '/health' }), 'response')).toHaveProperty([0, ':status'], 200)
    later.destroy()
  })

  test('a chain that is half written leaves the old in use, and the server up', async () => {
    const [from, control, serial] = [server.output.length, server.pidOf('control'), await servedSerial()]
    appendFileSync(paths.cert, `\n${pair.cert.slice(0, 200)}`)
    await until(() => server.output.includes(paths.cert, from))
    expect(server.output.slice(from)).toContain('Keeping the old certificate')
    expect([await servedSerial(), server.pidOf('control')]).toEqual([serial, control])
  })

  test('a renewal that came while the server was being set up is not missed', async () => {
    const [own, renewed] = [{ cert: join(folder, 'own-cert.pem'), key: join(folder, 'own-key.pem') }, await issue()]
    for (const part of ['cert', 'key'] as const) writeFileSync(own[part], renewed[part])
    const served: string[] = []
    watchTlsFiles(
      own,
      pair,
      (files) => served.push(serialOf(files)),
      () => {},
    )
    for (const path of Object.values(own)) unwatchFile(path)
    expect(served).toEqual([serialOf(renewed)])
  })

  test('a broken, mismatched or missing file stops the start, with its name', async () => {
    const [other, broken] = [join(folder, 'other.pem'), join(folder, 'broken.pem')]
    writeFileSync(paths.cert, pair.cert)
    writeFileSync(other, (await issue()).key)
    writeFileSync(broken, 'not PEM')
    const start = (...flags: string[]) =>
      run([BERTH, 'up', '--data-dir', join(folder, 'data'), ...server.egressFlags, ...flags])
    for (const key of [other, broken, join(folder, 'absent.pem')])
      await expect(start('--tls-cert', paths.cert, '--tls-key', key)).rejects.toThrow(
        `cannot use ${paths.cert} and ${key}`,
      )
    await expect(start('--tls-cert', paths.cert)).rejects.toThrow('go together')
  })
})
