import { once } from 'node:events'
import { createServer } from 'node:http'
import type { AddressInfo } from 'node:net'
import { Readable } from 'node:stream'
import { KiB, MiB } from '../src/common/limits.ts'
import { Endpoint } from './endpoint.ts'
import { LARGE_MIB } from './report.ts'

const BLOCK = Buffer.alloc(MiB)

/** The floor for files: one socket with nothing behind it. It drops what it is sent, and answers from memory. */
export async function bareSocket() {
  const server = createServer(async (request, response) => {
    if (request.method === 'POST') await once(request.resume(), 'end')
    if (request.method === 'POST' || request.url.includes('small')) response.end(BLOCK.subarray(0, KiB))
    else Readable.from(Array(LARGE_MIB).fill(BLOCK)).pipe(response)
  })
  await once(server.listen(0, '127.0.0.1'), 'listening')
  const endpoint = new Endpoint('a bare socket', `http://127.0.0.1:${(server.address() as AddressInfo).port}`, 'none')
  return { endpoint, [Symbol.dispose]: () => void server.close() }
}
