import { Sandbox, Template } from 'e2b'
import type { Server } from '../test/support/server.ts'
import { elapsed, type Row, RUNS, summarize, timed } from './report.ts'

/** A build of two small steps on `base`, with nothing cached and then unchanged. */
export async function* templates({ client }: Server): AsyncGenerator<Row> {
  const [firsts, rebuilds] = [[] as number[], [] as number[]]
  for (let run = 0; run < RUNS; run++) {
    const template = Template()
      .fromBaseImage()
      .runCmd(`head -c 32M /dev/urandom > data${run}`)
      .runCmd('python3 -m venv env')
    for (const times of [firsts, rebuilds]) times.push(await elapsed(() => Template.build(template, 'timed', client)))
  }
  yield summarize('a first build', 'ms', firsts)
  yield summarize('the same build, unchanged', 'ms', rebuilds)
  yield summarize(
    'the unchanged build over the first',
    'times',
    rebuilds.map((time, run) => time / firsts[run]),
  )
  yield await timed("create from it, to a first command's result", RUNS, async () => {
    const sandbox = await Sandbox.create('timed', client)
    await sandbox.commands.run('true')
    void sandbox.kill().catch(() => {})
  })
}
