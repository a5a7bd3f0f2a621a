import assert from 'node:assert/strict'
import { KiB } from '../src/common/limits.ts'
import { type Row, timed } from './report.ts'
import { create, type Target } from './target.ts'

/** Through E2B's JavaScript client. What grows is timed at two sizes, to show that its cost grows no faster. */
export async function* sdk(target: Target): AsyncGenerator<Row> {
  const sandbox = await create(target)
  const { commands, files } = sandbox
  try {
    const small = 'x'.repeat(KiB)
    yield await timed('e2b: a short command', 100, async () =>
      assert.equal((await commands.run('echo hello')).stdout, 'hello\n'),
    )
    yield await timed('e2b: write 1 KiB', 1000, () => files.write('small', small))
    yield await timed('e2b: read 1 KiB', 1000, async () => assert.equal(await files.read('small'), small))

    for (const count of [1000, 10_000]) {
      const [folder, many] = [`of${count}`, count.toLocaleString('en')]
      const entries = Array.from({ length: count }, (_, at) => ({ path: `${folder}/${at % 100}/${at}`, data: small }))
      yield await timed(`e2b: write ${many} files in one call`, 3, () => files.write(entries))
      yield await timed('e2b: list them', 3, async () =>
        assert.equal((await files.list(folder, { depth: 2 })).length, count + 100),
      )
      yield await timed(`e2b: a command printing ${many} lines, one at a time`, 3, async () =>
        assert.equal((await commands.run(`for _ in {1..${count}}; do echo x; done`)).stdout.length, 2 * count),
      )
    }

    for (const depth of [20, 200]) {
      await commands.run(
        `for _ in {1..${depth}}; do mkdir -p deep${depth}; cd deep${depth}; for n in {1..9}; do : >$n; done; done`,
      )
      yield await timed(`e2b: list folders ${depth} deep, with 9 files in each`, 5, async () =>
        assert.equal((await files.list(`deep${depth}`, { depth })).length, 10 * depth - 1),
      )
    }

    for (const count of [20, 200]) {
      let heard = () => {}
      const watches = await Promise.all(Array.from({ length: count }, () => files.watchDir('.', () => heard())))
      let folders = 0
      yield await timed(`e2b: an event reaching ${count} watchers`, 20, async () => {
        const all = Promise.withResolvers<void>()
        let left = count
        heard = () => --left === 0 && all.resolve()
        await Promise.all([commands.run(`mkdir watched${count}-${folders++}`), all.promise])
      })
      await Promise.all(watches.map((watch) => watch.stop()))
    }
  } finally {
    await sandbox.kill()
  }
}
