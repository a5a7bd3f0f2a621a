import { cpus, release, totalmem } from 'node:os'
import { Option, program } from 'commander'
import { meet, tool } from '../src/cli/setup/requirements.ts'
import { Server } from '../test/support/server.ts'
import { admission } from './admission.ts'
import { bareSocket } from './bare-socket.ts'
import { creates } from './creates.ts'
import { fileRows, portRows, processRows } from './data-plane.ts'
import { egress } from './egress.ts'
import { Endpoint } from './endpoint.ts'
import { idle } from './idle.ts'
import { interfaces } from './interfaces.ts'
import { interpreter } from './interpreter.ts'
import { lists } from './lists.ts'
import { memoryGrowth } from './memory.ts'
import { moves } from './moves.ts'
import { formatRow, HEADING, type Row } from './report.ts'
import { scale } from './scale.ts'
import { create, type Target } from './target.ts'
import { templates } from './templates.ts'

type Rows = (endpoints: Endpoint[]) => AsyncGenerator<Row>

async function* besidePeers(target: Target, rows: Rows): AsyncGenerator<Row> {
  const sandbox = await create(target)
  using floor = await bareSocket()
  const others = options.peerUrl?.map(Endpoint.peer) ?? (rows === fileRows ? [floor.endpoint] : [])
  try {
    yield* rows([Endpoint.of(sandbox, target.sandboxUrl), ...others])
  } finally {
    await sandbox.kill()
  }
}

/** These need nothing but E2B's protocol. */
const anyServer = {
  files: (target: Target) => besidePeers(target, fileRows),
  processes: (target: Target) => besidePeers(target, processRows),
  ports: (target: Target) => besidePeers(target, portRows),
}
const ownServer = {
  creates,
  moves,
  admission,
  idle,
  memory: memoryGrowth,
  interfaces,
  lists,
  egress,
  interpreter,
  templates,
  scale,
}
const suites = Object.keys({ ...anyServer, ...ownServer })

const options = program
  .description('Times a Berth that it starts itself, beside a peer or the floor.')
  .option('--peer-url <urls...>', "E2B's data plane, as http://HOST:PORT/SANDBOX_ID, with Berth's base image")
  .option('--url <url>', 'time this server in place of a Berth of its own; its key is read from E2B_API_KEY')
  .option('--sandbox-url <url>', 'where its sandboxes are reached, if not there too')
  .addOption(new Option('--only <suites...>', 'run only these').choices(suites))
  .option('--json', 'print data instead of a table')
  .parse()
  .opts()

async function* measureOwnServer(): AsyncGenerator<Row> {
  console.error('Starting Berth; a first run builds its base template')
  const server = await Server.start()
  console.error(/^Sandboxes run in .*/m.exec(server.output)?.[0])
  try {
    for (const name of options.only ?? suites) yield* anyServer[name]?.(server.client) ?? ownServer[name](server)
  } finally {
    await server.close()
  }
}

async function* measureOtherServer(): AsyncGenerator<Row> {
  const { url: apiUrl, sandboxUrl = apiUrl } = options
  const apiKey = process.env.E2B_API_KEY ?? program.error("error: set E2B_API_KEY to the server's key")
  for (const name of options.only ?? Object.keys(anyServer)) {
    const suite = anyServer[name] ?? program.error(`error: ${name} needs a Berth of the benchmark's own`)
    yield* suite({ apiKey, apiUrl, sandboxUrl, domain: new URL(sandboxUrl).host })
  }
}

await meet([tool('wrk', 'wrk'), tool('curl', 'curl')], console.error)
const machine = `${cpus().length} cores of ${cpus()[0].model}, ${Math.round(totalmem() / 2 ** 30)} GiB, Linux ${release()}`
const rows: Row[] = []
for await (const row of options.url ? measureOtherServer() : measureOwnServer()) {
  if (rows.push(row) === 1 && !options.json) console.log(`${machine}\n\n${HEADING}`)
  if (!options.json) console.log(formatRow(row))
}
if (options.json) console.log(JSON.stringify({ machine, rows }, null, 2))
process.exit(0)
