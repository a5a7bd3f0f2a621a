import { afterAll, describe } from 'bun:test'
import { startInterpreterLab } from '../support/interpreter-lab.ts'
import { access } from './access.ts'
import { clients } from './clients.ts'
import { contexts } from './contexts.ts'
import { languages } from './languages.ts'
import { lifecycle } from './lifecycle.ts'
import { mcp } from './mcp.ts'
import { results } from './results.ts'

// One file, so that the template is built once.
const lab = await startInterpreterLab()
afterAll(lab.close)
const sandbox = await lab.create({ envs: { GIVEN: 'at create' } })
const rig = { ...lab, sandbox }
export type Rig = typeof rig

for (const suite of [results, languages, contexts, access, lifecycle, clients, mcp])
  describe(suite.name, () => suite(rig))
