import { afterAll, describe } from 'bun:test'
import { startInterpreterLab } from '../support/interpreter-lab.ts'
import { access } from './access.ts'
import { building } from './building.ts'
import { clients } from './clients.ts'
import { contexts } from './contexts.ts'
import { languages } from './languages.ts'
import { lifecycle } from './lifecycle.ts'
import { mcp } from './mcp.ts'
import { results } from './results.ts'

// One file, so that the template is built once.
const lab = await startInterpreterLab()
afterAll(lab.close)
const { promise, resolve } = Promise.withResolvers()
lab.index.opened = promise
/** What a client with its default timeout hears while the build cannot finish. */
const firstUse: Error = await lab.create().catch((error) => error)
resolve(undefined)
await lab.prepare()
const sandbox = await lab.create({ envs: { GIVEN: 'at create' } })
const rig = { ...lab, firstUse, sandbox }
export type Rig = typeof rig

for (const suite of [results, languages, contexts, access, lifecycle, clients, mcp, building])
  describe(suite.name, () => suite(rig))
