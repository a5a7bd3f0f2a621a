import { writeSync } from 'node:fs'
import { messageOf } from '../common/errors.ts'
import { sudo } from '../guest/sudo/client.ts'

sudo().then(process.exit, (error) => {
  writeSync(2, `sudo: ${messageOf(error)}\n`)
  process.exit(1)
})
