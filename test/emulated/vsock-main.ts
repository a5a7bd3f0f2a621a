import { DEFAULT_CACHE_FOLDER } from '../../src/cli/setup/provision.ts'
import { emulate } from './machine.ts'

const script = 'bin/bun test --timeout=600000 ./test/emulated/agent-vsock.emulated.ts'
process.exit(await emulate({ script, cacheDir: process.env.BERTH_CACHE_DIR ?? DEFAULT_CACHE_FOLDER, artifacts: [] }))
