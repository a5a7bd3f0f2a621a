import type { IncomingMessage } from 'node:http'
import type { Duplex } from 'node:stream'
import { switchingTo } from '../../channels/http-forward.ts'
import { splice } from '../../channels/splice.ts'
import { BerthError } from '../../common/errors.ts'
import { REQUEST_ID_HEADER } from '../../common/request-id.ts'
import type { ControlPlane } from '../../control/control-plane.ts'
import type { Router } from '../../routing/router.ts'
import { callerFor } from '../api.ts'
import { noteOn } from '../request-log.ts'
import { parsePort } from '../targets.ts'
import { PortSocket } from './port-socket.ts'

const PATH = /^\/berth\/v1\/sandboxes\/([^/]+)\/ports\/([^/]+)\/tunnel$/

/** Raw TCP to a port, for its sandbox's owner: after the 101, the connection is the port's. */
export async function openTunnel(request: IncomingMessage, client: Duplex, control: ControlPlane, router: Router) {
  const [, id, port] = PATH.exec(request.url ?? '') ?? []
  if (!id || !port || request.headers.upgrade?.toLowerCase() !== 'tcp') {
    throw new BerthError(
      'invalid_argument',
      'the upgrades here are to tcp at /berth/v1/sandboxes/{id}/ports/{port}/tunnel, and to websocket at .../{id}/process',
    )
  }
  noteOn(request).route = 'tunnel'
  const caller = await callerFor(request, control, id)
  const socket = new PortSocket(router.open(caller, 'joinPort', { port: parsePort(port), protocol: 'tcp' }))
  socket.on('error', () => {})
  await socket.connected
  client.write(switchingTo('tcp', [[REQUEST_ID_HEADER, caller.requestId]]))
  splice(client, socket)
}
