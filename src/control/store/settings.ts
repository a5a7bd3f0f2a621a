import type { Database } from './schema.ts'

export async function readSetting(db: Database, name: string): Promise<string | undefined> {
  return (await db.selectFrom('settings').select('value').where('name', '=', name).executeTakeFirst())?.value
}

/** The value that stands: of replicas that start together, the first one's. */
export async function settleSetting(db: Database, name: string, make: () => Promise<string>): Promise<string> {
  const known = await readSetting(db, name)
  if (known !== undefined) return known
  const insert = db.insertInto('settings').values({ name, value: await make() })
  await insert.onConflict((conflict) => conflict.doNothing()).execute()
  return settleSetting(db, name, make)
}

/** Compare-and-swap. */
export async function swapSetting(db: Database, name: string, before: string, value: string): Promise<boolean> {
  const update = db.updateTable('settings').set({ value }).where('name', '=', name).where('value', '=', before)
  return (await update.executeTakeFirst()).numUpdatedRows > 0n
}
