import { runAgent } from '../guest/agent.ts'

runAgent(0)
