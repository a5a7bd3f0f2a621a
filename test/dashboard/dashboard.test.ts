import { afterAll } from 'bun:test'
import { browser, server } from './rig.ts'

// The parts share a server and a browser. The first needs a server with no sandboxes.
await import('./overview.ts')
await import('./keys.ts')
await import('./sandbox.ts')
await import('./isolation.ts')

afterAll(() => browser.close().finally(() => server.close()))
