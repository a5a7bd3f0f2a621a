import { Exit } from '../cli/failure.ts'
import { warn } from '../cli/output.ts'
import { programFor } from '../cli/program.ts'
import { messageOf } from '../common/errors.ts'

try {
  await (await programFor(process.argv[2])).parseAsync()
} catch (error) {
  if (messageOf(error)) warn(messageOf(error))
  process.exitCode = error instanceof Exit ? error.code : 1
}
process.exit()
