import { once } from 'node:events'
import { connect, type Socket } from 'node:net'

/** A proxy that wants one login, and notes where it was asked to go. */
export class MockProxy {
  readonly targets: string[] = []
  /** Sent in one write with its answer, as if the far end had spoken first. */
  greeting = ''

  constructor(private readonly login: string) {}

  readonly http = async (client: Socket): Promise<void> => {
    const head = (await next(client)).toString()
    if (!head.toLowerCase().includes('proxy-authorization: basic ') || !head.includes(btoa(this.login)))
      return void client.end('HTTP/1.1 407 Who are you\r\n\r\n')
    const [, host = '', port] = /^CONNECT ([\d.]+):(\d+) /.exec(head) ?? []
    this.#join(client, host, Number(port), Buffer.from('HTTP/1.1 200 OK\r\n\r\n'), 'HTTP/1.1 502 No\r\n\r\n')
  }

  readonly socks = async (client: Socket): Promise<void> => {
    if (!(await next(client)).subarray(2).includes(2)) return void client.end(Buffer.of(5, 0xff))
    client.write(Buffer.of(5, 2))
    const fields = await next(client)
    const nameEnd = 2 + (fields[1] ?? 0)
    if (`${fields.subarray(2, nameEnd)}:${fields.subarray(nameEnd + 1)}` !== this.login)
      return void client.end(Buffer.of(1, 1))
    client.write(Buffer.of(1, 0))
    const request = await next(client)
    const answer = (status: number) => Buffer.of(5, status, 0, 1, 0, 0, 0, 0, 0, 0)
    this.#join(client, request.subarray(4, 8).join('.'), request.readUInt16BE(8), answer(0), answer(5))
  }

  #join(client: Socket, host: string, port: number, yes: Buffer, no: Buffer | string): void {
    this.targets.push(`${host}:${port}`)
    const far = connect({ host, port, allowHalfOpen: true }, () => {
      client.write(Buffer.concat([yes, Buffer.from(this.greeting)]))
      client.pipe(far).pipe(client)
    })
    far.on('error', () => client.end(no))
    client.on('error', () => far.destroy())
  }
}

/** Each message of a handshake waits for an answer, so it comes alone. */
async function next(client: Socket): Promise<Buffer> {
  const [bytes] = await once(client.resume(), 'data').catch(() => new Promise<never>(() => {}))
  client.pause()
  return bytes
}
