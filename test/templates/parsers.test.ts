import { expect, test } from 'bun:test'
import fc from 'fast-check'
import { absolute, contextAfter, expand } from '../../src/builds/recipe.ts'
import { planPull } from '../../src/builds/registries.ts'
import { BerthError } from '../../src/common/errors.ts'
import { parse } from '../../src/common/parse.ts'
import { NewTemplate, StartBuild } from '../../src/edge/e2b/template-requests.ts'
import { holds } from '../support/property.ts'

const context = { env: {}, user: 'user', workdir: '' }
const pieces = (...words: string[]) => fc.array(fc.constantFrom(...words), { maxLength: 8 }).map((all) => all.join(''))

test('variables expand as they do in bash', () => {
  const env = { A: 'one $B', B: '' }
  const braced = ['A', 'B:-x y', 'A:+z', 'C:+z', 'A:+:$A', 'C:-$A'].map((inner) => `\${${inner}}`)
  const texts = fc.sample(pieces('$A', ...braced, '\\$', 'B', '/', ' '), {
    seed: 1,
    numRuns: 300,
  })
  const script = texts.map((text) => `echo "${text}"`).join('\n')
  const answers = Bun.spawnSync(['/bin/bash', '-c', script], { env }).stdout.toString().split('\n')
  expect(texts.map((text) => expand(text, env))).toEqual(answers.slice(0, -1))
})

test('variables that double themselves are refused before they fill memory', () => {
  const doubling = (before: typeof context) => contextAfter(before, { type: 'ENV', pairs: [['A', 'x$A$A']] })
  expect(() => Array.from({ length: 100 }).reduce(doubling, context)).toThrow('over 256 KiB')
})

test('a path comes out absolute and tidy, and ends in a slash only if it names a folder', () => {
  holds(
    fc.property(pieces('a', '/', '.', '..', '~', ' '), (path) => {
      const result = absolute(path, context)
      expect(result).toMatch(/^\//)
      expect(result).not.toMatch(/\/\/|\/\.\.?(\/|$)/)
      if (result !== '/') expect(result.endsWith('/')).toBe(/(^|\/)\.{0,2}$/.test(path))
    }),
  )
})

test.each([
  ['localhost:5000/a:1@sha256:ab', ['docker://localhost:5000/a@sha256:ab', '--src-tls-verify=false'], 5000],
  ['http://127.0.0.1:5000/a', ['docker://localhost:5000/a', '--src-tls-verify=false'], 5000],
  ['localhost.test:5000/localhost:5000/a', ['docker://localhost.test:5000/localhost:5000/a'], undefined],
])('only a name on the host opens its port: %s', (image, args, hostPort) => {
  expect(planPull({ image }, 5000)).toEqual({ args, hostPort })
})

test.each([
  ['scratch', 'cannot start from scratch'],
  ['$UNSET', 'is not the name of an image'],
  ['--debug', 'is not the name of an image'],
])('FROM %s is refused, with the reason', (fromImage, reason) => {
  expect(() => parse(StartBuild, { fromImage }, 'request')).toThrow(reason)
})

test("the host's registry is closed by default", () => {
  expect(() => planPull({ image: 'localhost:5000/a' })).toThrow('--local-registry 5000')
})

test('any request is either understood or refused', () => {
  const words = fc.array(fc.oneof(fc.string(), fc.constantFrom('', 'root', '0644', 'true', '../x')), { maxLength: 5 })
  const step = fc.record({
    type: fc.constantFrom('RUN', 'COPY', 'ENV', 'USER', 'WORKDIR', 'ADD'),
    args: words,
    filesHash: fc.constant('ab'),
  })
  const outcomes = new Set<string>()
  holds(
    fc.property(step, fc.jsonValue(), (step, noise) => {
      for (const [schema, body] of [
        [StartBuild, { fromTemplate: 'base', steps: [step] }],
        [StartBuild, noise],
        [NewTemplate, { name: noise }],
      ] as const) {
        try {
          const { steps: [parsed] = [] } = parse(schema, body, 'request')
          if (parsed) outcomes.add(parsed.type)
          if (parsed?.type === 'COPY') expect(parsed.source).not.toBe('../x')
          if (parsed?.type === 'ENV') expect(parsed.pairs.flat()).toEqual(step.args)
        } catch (error) {
          if (!(error instanceof BerthError)) throw error
          expect(error.code).toBe('invalid_argument')
        }
      }
    }),
    1000,
  )
  expect(outcomes.size).toBe(5)
})
