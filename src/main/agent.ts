import { runAgent } from '../guest/agent.ts'

const [, , machine] = process.argv
runAgent(machine ? JSON.parse(machine) : undefined)
