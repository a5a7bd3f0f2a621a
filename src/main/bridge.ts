import { writeSync } from 'node:fs'
import { runBridge } from '../bridge/bridge.ts'

// A service manager signals every process when Berth stops, and the bridge must last until its sandbox is paused.
process.on('SIGTERM', () => {})

void runBridge(JSON.parse(process.argv[2] ?? '')).then(() => writeSync(1, 'ready\n'))
