import { StdioServerTransport, serveStdio } from '@modelcontextprotocol/server/stdio'
import type { BerthClient } from '../client/client.ts'
import type { Servers } from './server.ts'

/** It also closes itself: at the end of its input, or on a message that is too large. */
class Transport extends StdioServerTransport {
  readonly closed = Promise.withResolvers<void>()

  override close(): Promise<void> {
    return super.close().finally(this.closed.resolve)
  }
}

/** Serves the process that started this one, until that leaves or `stopped` settles. */
export async function serveOverStdio(servers: Servers, connect: () => BerthClient, stopped: Promise<void>) {
  const transport = new Transport()
  const onerror = (error: Error) => console.error(`berth mcp: ${error.message}`)
  const serving = serveStdio(() => servers.create(connect), { transport, onerror })
  await Promise.race([stopped, transport.closed.promise])
  await serving.close()
}
