import { cpus, release, totalmem } from 'node:os'
import { Option, program } from 'commander'
import { Server } from '../test/support/server.ts'
import { egress } from './egress.ts'
import { interpreter } from './interpreter.ts'
import { memoryGrowth } from './memory.ts'
import { moves } from './moves.ts'
import { ports } from './ports.ts'
import { publicApi } from './public-api.ts'
import { formatRow, HEADING, type Row } from './report.ts'
import { scale } from './scale.ts'
import { templates } from './templates.ts'

const suites = {
  memory: memoryGrowth,
  api: (server: Server) => publicApi(server.client),
  ports: (server: Server) => ports(server.client),
  egress,
  interpreter,
  moves,
  templates,
  scale,
}

const options = program
  .description('Times a Berth that it starts itself, or any server that speaks the E2B protocol.')
  .option('--url <url>', 'the server to time; its key is read from E2B_API_KEY')
  .option('--sandbox-url <url>', 'where its sandboxes are reached, if not there too')
  .addOption(new Option('--only <suites...>', 'run only these').choices(Object.keys(suites)).conflicts('url'))
  .option('--json', 'print data instead of a table')
  .parse()
  .opts()

async function* measureOwnServer(): AsyncGenerator<Row> {
  console.error('Starting Berth; a first run builds its base template')
  const server = await Server.start()
  console.error(/^Sandboxes run in .*/m.exec(server.output)?.[0])
  try {
    for (const name of options.only ?? Object.keys(suites)) yield* suites[name](server)
  } finally {
    await server.close()
  }
}

async function* measureOtherServer(): AsyncGenerator<Row> {
  const { url: apiUrl, sandboxUrl = apiUrl } = options
  const apiKey = process.env.E2B_API_KEY ?? program.error("error: set E2B_API_KEY to the server's key")
  for (const suite of [publicApi, ports]) yield* suite({ apiKey, apiUrl, sandboxUrl, domain: new URL(sandboxUrl).host })
}

const machine = `${cpus().length} cores of ${cpus()[0].model}, ${Math.round(totalmem() / 2 ** 30)} GiB, Linux ${release()}`
const rows: Row[] = []
for await (const row of options.url ? measureOtherServer() : measureOwnServer()) {
  if (rows.push(row) === 1 && !options.json) console.log(`${machine}\n\n${HEADING}`)
  if (!options.json) console.log(formatRow(row))
}
if (options.json) console.log(JSON.stringify({ machine, rows }, null, 2))
process.exit(0)
