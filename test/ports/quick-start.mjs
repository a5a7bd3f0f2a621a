import { randomBytes } from 'node:crypto'
import { Sandbox } from 'e2b'

// What a user would write, set up by the environment alone. It runs under Node too, where the client speaks HTTP/2.

const sandbox = await Sandbox.create()
const cat = await sandbox.commands.run('cat', { background: true, stdin: true })
await cat.sendStdin('typed')
await cat.closeStdin()
console.log((await cat.wait()).stdout)
await sandbox.commands.run('exit 7').catch(({ exitCode }) => console.log(`exit code ${exitCode}`))

const bytes = randomBytes(8 << 20)
await sandbox.files.write('file', new Blob([bytes]))
if (bytes.equals(await sandbox.files.read('file', { format: 'bytes' }))) console.log('the file came back whole')
await sandbox.kill()
if (!(await sandbox.isRunning())) console.log('the sandbox is gone')
