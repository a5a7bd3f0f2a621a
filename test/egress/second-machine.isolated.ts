import { afterAll, expect, test } from 'bun:test'
import { spawn } from 'node:child_process'
import { once } from 'node:events'
import { join } from 'node:path'
import { run } from '../../src/common/run.ts'
import { Lab } from '../support/egress-lab.ts'
import { PortApp } from '../support/port-app.ts'

// The second machine is another empty network, with a cable to the lab's and no DNS at all.

const [HERE, THERE] = ['192.0.2.1', '192.0.2.2']
const ORIGIN = `http://${HERE}:7480`

const lab = await Lab.start()
const machine = spawn('unshare', ['--net', 'sh', '-c', 'echo ready; exec cat'])
await once(machine.stdout, 'data')
const there = (...command: string[]) => run(['nsenter', `--net=/proc/${machine.pid}/ns/net`, '--', ...command])
const plugIn = (address: string) => ['sh', '-c', `ip address add ${address}/24 dev cable && ip link set cable up`]
await run(['ip', 'link', 'add', 'cable', 'type', 'veth', 'peer', 'name', 'cable', 'netns', String(machine.pid)])
await Promise.all([run(plugIn(HERE)), there(...plugIn(THERE))])
const server = await lab.startServer(
  ...['--workers', '1', '--host', HERE, '--port', '7480', '--public-url', ORIGIN, '--behind-proxy'],
)
// The cable, and with it the server's address, ends with the second machine.
afterAll(() =>
  server.close().finally(() => {
    machine.stdin.end()
    lab.close()
  }),
)

test("E2B's client runs commands and transfers files from a second machine, by one address", async () => {
  const withEnv = ['sh', '-c', 'set -e; . "$0"; exec "$@"', join(server.dataDir, 'env')]
  const output = await there(...withEnv, process.execPath, join(import.meta.dir, '../ports/quick-start.mjs'))
  expect(output).toEqual(['typed', 'exit code 7', 'the file came back whole', 'the sandbox is gone'])
})

test('a port is reached from there by headers', async () => {
  const { sandbox } = await PortApp.create(server)
  const headers = JSON.stringify({ 'e2b-sandbox-id': sandbox.sandboxId, 'e2b-sandbox-port': '8000' })
  const [seen = ''] = await there(
    process.execPath,
    '-p',
    `await (await fetch('${ORIGIN}', { headers: ${headers} })).text()`,
  )
  expect(JSON.parse(seen)).toMatchObject({ sandbox: sandbox.sandboxId, address: ['127.0.0.1', 8000] })
})
