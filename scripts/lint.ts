import { join } from 'node:path'
import { importViolations } from './import-rule.ts'

const root = join(import.meta.dir, '..')
const passes = (tool: string, ...args: string[]) =>
  Bun.spawnSync([join(root, 'node_modules/.bin', tool), ...args], {
    cwd: root,
    stdio: ['ignore', 'inherit', 'inherit'],
  }).success

const violations = importViolations(join(root, 'src'))
for (const violation of violations) console.error(violation)
const results = [
  violations.length === 0,
  passes('biome', 'ci', '--error-on-warnings'),
  passes('tsc'),
  passes('tsc', '--project', 'web'),
]
process.exit(results.every(Boolean) ? 0 : 1)
