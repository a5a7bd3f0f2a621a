import { once } from 'node:events'
import * as http from 'node:http'
import * as https from 'node:https'
import { type AddressInfo, createServer, type Socket } from 'node:net'
import { json } from 'node:stream/consumers'
import { type Command, InvalidArgumentError } from 'commander'
import { abort, splice } from '../../channels/splice.ts'
import { type BerthClient, NoAnswer } from '../../client/client.ts'
import { hasCode, messageOf } from '../../common/errors.ts'
import { mistake } from '../failure.ts'
import { hint, print, warn } from '../output.ts'
import { sandboxId } from '../sandbox-ids.ts'
import { stopSignal } from '../signals.ts'
import { between, repeatable } from '../values.ts'
import { type Json, reportingCommand, sandboxArgument, withClient } from './define.ts'

const LOOPBACK = '127.0.0.1'

interface Ports {
  local: number
  remote: number
}

function ports(text: string): Ports {
  const [, local, remote] = /^(?:(\d+):)?(\d+)$/.exec(text) ?? []
  if (!remote) throw new InvalidArgumentError('It must be PORT or LOCAL:PORT.')
  return { local: between(0, 65_535)(local ?? remote), remote: between(1, 65_535)(remote) }
}

function openTunnel({ url, key }: BerthClient, id: string, port: number): Promise<Socket> {
  const headers = { connection: 'upgrade', upgrade: 'tcp', 'x-api-key': key }
  const { request } = url.startsWith('https:') ? https : http
  return new Promise((resolve, reject) => {
    request(`${url}/berth/v1/sandboxes/${id}/ports/${port}/tunnel`, { headers, agent: false })
      .on('upgrade', (_, socket, head) => {
        socket.allowHalfOpen = true
        if (head.length > 0) socket.unshift(head)
        resolve(socket.setNoDelay())
      })
      .on('response', async (response) => {
        const { message } = Object(await json(response).catch(() => undefined))
        reject(new Error(message ?? `${url} answered ${response.statusCode}`))
      })
      .on('error', (error) => reject(new NoAnswer(url, error.message)))
      .end()
  })
}

async function forward(client: BerthClient, id: string, { local, remote }: Ports): Promise<Ports> {
  const server = createServer({ allowHalfOpen: true, pauseOnConnect: true, noDelay: true }, (socket) => {
    socket.on('error', () => {})
    openTunnel(client, id, remote).then(
      (tunnel) => splice(socket, tunnel),
      (error) => {
        warn(`a connection to port ${remote} failed: ${messageOf(error)}`)
        abort(socket)
      },
    )
  })
  await once(server.listen(local, LOOPBACK), 'listening').catch((error) => {
    const why = hasCode(error, 'EADDRINUSE') ? 'is in use' : hasCode(error, 'EACCES') ? 'needs root' : messageOf(error)
    throw mistake(`local port ${local} ${why}\nChoose another as LOCAL:${remote}, or any free one as 0:${remote}`)
  })
  return { local: (server.address() as AddressInfo).port, remote }
}

export function addPortForwardCommand(program: Command): void {
  reportingCommand(program, 'port-forward', "reach a sandbox's TCP ports at 127.0.0.1, until Ctrl-C", [
    'berth port-forward k3f 8000',
    'berth port-forward k3f 15432:5432 0:6379',
  ])
    .addArgument(sandboxArgument())
    .argument('<ports...>', 'PORT, or LOCAL:PORT; a LOCAL of 0 takes a free one', repeatable(ports))
    .action(
      withClient(async (client, typed: string, wanted: Ports[], options: Json) => {
        const id = await sandboxId(client, typed)
        // A sandbox that is absent, or a key that may not reach it, fails now and not at the first connection.
        await client.call('POST /sandboxes/{id}/access', { id })
        const open = await Promise.all(wanted.map((pair) => forward(client, id, pair)))
        const stopped = stopSignal()
        const inWords = ({ local, remote }: Ports) => `${LOOPBACK}:${local} -> port ${remote} of ${id}`
        await print(options.json ? [JSON.stringify(open)] : open.map(inWords))
        hint('Ctrl-C ends this.')
        await stopped
      }),
    )
}
