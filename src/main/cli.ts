import { program } from '../cli/program.ts'
import { messageOf } from '../common/errors.ts'

try {
  await program.parseAsync()
} catch (error) {
  console.error(`berth: ${messageOf(error)}`)
  process.exitCode = 1
}
process.exit()
