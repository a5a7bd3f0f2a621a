import { afterAll, beforeAll, describe } from 'bun:test'
import { copying } from './commands/copying.ts'
import { finding } from './commands/finding.ts'
import { setUp, tearDown } from './commands/fixture.ts'
import { forwarding } from './commands/forwarding.ts'
import { managing } from './commands/managing.ts'
import { running } from './commands/running.ts'
import { templates } from './commands/templates.ts'
import { terminals } from './commands/terminals.ts'

// The client commands, as a user runs them, against one server.

beforeAll(setUp)
afterAll(tearDown)

describe('finding the server', finding)
describe('run and exec', running)
describe('on a terminal', terminals)
describe('cp', copying)
describe('port-forward', forwarding)
describe('managing', managing)
describe('templates', templates)
