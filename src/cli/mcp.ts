import { once } from 'node:events'
import { createServer } from 'node:http'
import type { AddressInfo } from 'node:net'
import { setTimeout as sleep } from 'node:timers/promises'
import { getRequestListener } from '@hono/node-server'
import { Command, InvalidArgumentError } from 'commander'
import { messageOf } from '../common/errors.ts'
import { isHostAndPort, unbracketed } from '../common/host-names.ts'
import { SECOND } from '../common/limits.ts'
import type { Servers } from '../mcp/server.ts'
import { examples } from './commands/define.ts'
import { type ConnectionOptions, clientOf, connect, findServer, withConnection } from './connection.ts'
import { isLoopback } from './env-file.ts'
import { mistake } from './failure.ts'
import { say } from './output.ts'
import { variable } from './secrets.ts'
import { stopSignal } from './signals.ts'
import { origin } from './values.ts'

// The SDK is imported only when this command runs, so no other command's process holds it.

interface McpOptions extends ConnectionOptions {
  listen?: string | true
  publicUrl?: string
  behindProxy?: boolean
}

const DEFAULT_ADDRESS = '127.0.0.1:7490'
const TIME_TO_END_COMMANDS = 3 * SECOND

function address(text: string): string {
  const whole = /^\d+$/.test(text) ? `127.0.0.1:${text}` : text
  if (isHostAndPort(whole)) return whole
  throw new InvalidArgumentError('It must be PORT or HOST:PORT.')
}

async function serveOverHttp(servers: Servers, options: McpOptions, stopped: Promise<void>): Promise<void> {
  const { listen, publicUrl, behindProxy } = options
  const { hostname, port } = new URL(`tcp://${listen === true ? DEFAULT_ADDRESS : listen}`)
  if (options.keyFile) throw mistake('--listen takes no --key-file: callers bring their own')
  if (!isLoopback(hostname) && !(behindProxy && publicUrl)) {
    const advice = 'it needs a TLS proxy in front, --behind-proxy and --public-url'
    throw mistake(`${hostname} is not a loopback address, and requests carry keys: ${advice}`)
  }
  const berthUrl = options.url ?? ((!options.dataDir && variable('E2B_API_URL')) || findServer(options).url)
  const hostnames = ['localhost', '127.0.0.1', '[::1]', hostname, ...(publicUrl ? [new URL(publicUrl).hostname] : [])]

  const { HttpEndpoint, MCP_PATH } = await import('../mcp/http.ts')
  const endpoint = new HttpEndpoint(servers, (key) => clientOf({ url: berthUrl, key }), hostnames)
  const listener = getRequestListener(
    (request, { outgoing }) => {
      const ended = new AbortController()
      outgoing.once('close', () => ended.abort())
      return endpoint.answer(request, ended.signal)
    },
    { overrideGlobalObjects: false },
  )
  const server = createServer(listener)
  await once(server.listen(Number(port), unbracketed(hostname)), 'listening').catch((error) => {
    throw mistake(`cannot listen on ${hostname}:${port}: ${messageOf(error)}\nPass another --listen`)
  })
  const own = publicUrl ?? `http://${hostname}:${(server.address() as AddressInfo).port}`
  say(`MCP is served at ${new URL(MCP_PATH, own)} for ${berthUrl}. Send a Berth key as the bearer token.`)
  await stopped
  server.closeAllConnections()
}

async function mcp(options: McpOptions): Promise<void> {
  const servers = new (await import('../mcp/server.ts')).Servers()
  if (options.listen) await serveOverHttp(servers, options, stopSignal())
  else if (options.publicUrl || options.behindProxy) throw mistake('--public-url and --behind-proxy go with --listen')
  else {
    if (process.stdin.isTTY)
      console.error('Waiting for an MCP client on stdin. `berth mcp --help` says how to add one.')
    await (await import('../mcp/stdio.ts')).serveOverStdio(servers, () => connect(options), stopSignal())
  }
  await Promise.race([servers.settled(), sleep(TIME_TO_END_COMMANDS)])
}

export const mcpCommand = () =>
  withConnection(new Command('mcp').description('serve sandboxes to an agent as MCP tools'))
    .option('--listen [[host:]port]', `serve streamable HTTP, and not stdio (default: ${DEFAULT_ADDRESS})`, address)
    .option('--behind-proxy', 'allow a non-loopback address, as a proxy in front adds TLS')
    .option('--public-url <url>', 'the address that MCP clients use', origin)
    .addHelpText(
      'after',
      examples([
        `{"mcpServers": {"berth": {"command": "berth", "args": ["mcp"]}}}   # in an agent's settings`,
        'berth mcp --listen   # callers send "Authorization: Bearer KEY"',
      ]),
    )
    .action(mcp)
