import { expect, test } from 'bun:test'
import { mkdirSync, mkdtempSync, rmSync, writeFileSync } from 'node:fs'
import { tmpdir } from 'node:os'
import { dirname, join } from 'node:path'
import { importViolations } from '../../scripts/import-rule.ts'

function violationsIn(files: Record<string, string>): string[] {
  const root = mkdtempSync(join(tmpdir(), 'berth-imports-'))
  try {
    for (const [path, text] of Object.entries(files)) {
      mkdirSync(dirname(join(root, path)), { recursive: true })
      writeFileSync(join(root, path), text)
    }
    return importViolations(root)
  } finally {
    rmSync(root, { recursive: true })
  }
}

test('the source keeps the rule', () => {
  expect(importViolations(join(import.meta.dir, '../../src'))).toEqual([])
})

test('allows imports from a lower folder, the same folder and packages', () => {
  const imports = ['../wire/frame.ts', './machine/host.ts', 'zod', 'node:fs'].map((name) => `import '${name}'`)
  expect(violationsIn({ 'worker/a.ts': imports.join('\n'), 'linux/b.ts': "import 'bun:ffi'" })).toEqual([])
})

test.each([
  ['a higher folder', 'wire/a.ts', '../worker/b.ts', 'worker/ is not below wire/'],
  ['a folder that has no place in the order', 'edge/a.ts', '../misc/b.ts', 'misc/ is not below edge/'],
  ['a file outside the source', 'edge/a.ts', '../../test/b.ts', '../ is not below edge/'],
  ["another process's folder", 'worker/a.ts', '../bridge/b.ts', 'worker/ and bridge/ meet only through wire/'],
  ['system calls outside linux/', 'guest/a.ts', 'bun:ffi', 'only linux/ makes system calls'],
])('catches an import of %s', (_, file, imported, why) => {
  expect(violationsIn({ [file]: `import { b } from '${imported}'` })).toEqual([expect.stringContaining(why)])
})

test.each([
  "import type { B } from '../control/b.ts'",
  "import {\n  b,\n} from '../control/b.ts'",
  "export * from '../control/b.ts'",
  "import '../control/b.ts'",
  'import { b } from "../control/b.ts"',
  "import { b } from '../control/b'",
  "import { b } from '../control/b.js'",
  "import { b } from './../wire/../control/b.ts'",
  "await import(\n  '../control/b.ts'\n)",
  'await import(`../control/b.ts`)',
  "require('../control/b.ts')",
])('catches a breach written as %j', (text) => {
  expect(violationsIn({ 'wire/a.ts': text })).toEqual(['wire/a.ts imports control/b.ts: control/ is not below wire/'])
})

test.each(['worker', 'bridge', 'agent', 'sudo'])('catches a path from the %s program to the signer', (program) => {
  const files = {
    [`main/${program}.ts`]: "import '../cli/a.ts'",
    'cli/a.ts': "import './b'",
    'cli/b.ts': "import '../control/signer.ts'",
  }
  expect(violationsIn(files)).toEqual([
    `main/${program}.ts reaches control/signer.ts: verifiers must not be able to sign`,
  ])
})
