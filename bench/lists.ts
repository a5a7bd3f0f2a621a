import assert from 'node:assert/strict'
import { Sandbox } from 'e2b'
import { randomId } from '../src/control/ids.ts'
import { BERTH, type Server } from '../test/support/server.ts'
import { databaseOf } from '../test/support/stored.ts'
import { type Row, timed } from './report.ts'

/** Long lists of sandboxes. No machine here runs so many, so they are copies of a paused one's row. */
export async function* lists(server: Server): AsyncGenerator<Row> {
  const original = await server.create()
  await original.pause()
  using db = databaseOf(server)
  const row = db.query('SELECT * FROM sandboxes WHERE id = ?').get(original.sandboxId)
  const insert = db.query(`INSERT INTO sandboxes (${Object.keys(row)}) VALUES (${Object.keys(row).map(() => '?')})`)
  const env = { PATH: process.env.PATH, E2B_API_URL: server.url, E2B_API_KEY: server.key }
  let total = 1
  try {
    for (const count of [1000, 10_000]) {
      db.transaction(() => {
        for (; total < count; total++)
          insert.run(...Object.values({ ...row, id: randomId(), started_at: row.started_at - total }))
      })()
      const many = count.toLocaleString('en')
      yield await timed(`e2b: list ${many} sandboxes, page by page`, 5, async () => {
        let listed = 0
        for (const pages = Sandbox.list(server.client); pages.hasNext; ) listed += (await pages.nextItems()).length
        assert.equal(listed, count)
      })
      yield await timed(`berth ls, of ${many}`, 5, async () =>
        assert.ok((await Bun.$`${BERTH} ls`.env(env).text()).split('\n').length > count),
      )
    }
  } finally {
    db.run('DELETE FROM sandboxes WHERE snapshot_id = ? AND id != ?', [row.snapshot_id, row.id])
    await original.kill()
  }
}
