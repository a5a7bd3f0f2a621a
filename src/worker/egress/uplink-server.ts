import { once } from 'node:events'
import { chmodSync, rmSync } from 'node:fs'
import { createServer, type Socket } from 'node:net'
import { z } from 'zod'
import { readLine } from '../../channels/first-bytes.ts'
import { MarkedStream } from '../../channels/marked-stream.ts'
import { SocketFolder } from '../../channels/socket-folder.ts'
import { splice } from '../../channels/splice.ts'
import { hasCode, messageOf } from '../../common/errors.ts'
import { limits, SECOND } from '../../common/limits.ts'
import { parse, parseJson } from '../../common/parse.ts'
import { peerCredentials } from '../../linux/unix-sockets.ts'
import { UPLINK_SOCKET, type UplinkAnswer, type UplinkRequest } from '../../wire/egress.ts'

const Request = z.strictObject({ address: z.ipv4(), port: z.int().min(1).max(0xffff) })

/** Serves one gateway's requests for connections. Returns how to stop, which also cuts them all. */
export async function serveUplink(
  jail: string,
  bridgePid: number | undefined,
  dial: (request: UplinkRequest) => Promise<Socket>,
) {
  const open = new Set<Socket>()
  const serve = async (gateway: Socket) => {
    const answer = (body: UplinkAnswer) => `${JSON.stringify(body)}\n`
    try {
      const line = (await readLine(gateway, 10 * SECOND)) ?? Buffer.alloc(0)
      const upstream = await dial(parse(Request, parseJson(line, 'the request'), 'request'))
      gateway.write(answer({}))
      splice(new MarkedStream(gateway), upstream)
    } catch (error) {
      const failure = hasCode(error, 'permission_denied') ? { refused: messageOf(error) } : { failed: messageOf(error) }
      gateway.end(answer(failure), () => gateway.destroy())
    }
  }
  const server = createServer({ allowHalfOpen: true }, (gateway) => {
    gateway.on('error', () => {}).on('close', () => open.delete(gateway))
    if (peerCredentials(gateway).pid !== bridgePid || open.size >= 2 * limits.outboundConnections)
      return void gateway.destroy()
    open.add(gateway)
    void serve(gateway)
  })

  // Held open, as closing the server unlinks its path, which must still be this socket's.
  const folder = new SocketFolder(jail)
  const path = folder.pathOf(UPLINK_SOCKET)
  rmSync(path, { force: true })
  await once(server.listen(path), 'listening')
  chmodSync(path, 0o666)
  return () => {
    server.close(() => folder[Symbol.dispose]())
    for (const gateway of open) gateway.destroy()
  }
}
