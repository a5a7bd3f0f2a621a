import type { IncomingMessage } from 'node:http'
import type { Duplex } from 'node:stream'
import { switchingTo } from '../../channels/http-forward.ts'
import { splice } from '../../channels/splice.ts'
import { BerthError } from '../../common/errors.ts'
import { REQUEST_ID_HEADER } from '../../common/request-id.ts'
import { requireScope } from '../../control/api-keys.ts'
import type { ControlPlane } from '../../control/control-plane.ts'
import type { Router } from '../../routing/router.ts'
import { authenticated, tenantsSandbox } from '../api.ts'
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
      'the only upgrade here is to tcp, at /berth/v1/sandboxes/{id}/ports/{port}/tunnel',
    )
  }
  const note = Object.assign(noteOn(request), { route: 'tunnel' })
  const key = await authenticated(request, control)
  requireScope(key, ['sandboxes'])
  const sandbox = await tenantsSandbox(control, key.tenant, id)
  note.sandbox = sandbox.id
  const { requestId } = note
  const caller = { sandbox: sandbox.id, token: await control.authority.issueToken(sandbox.id, key.id), requestId }
  const socket = new PortSocket(router.open(caller, 'joinPort', { port: parsePort(port), protocol: 'tcp' }))
  socket.on('error', () => {})
  await socket.connected
  client.write(switchingTo('tcp', [[REQUEST_ID_HEADER, requestId]]))
  splice(client, socket)
}
