import { randomBytes } from 'node:crypto'
import pg from 'pg'

export async function query(url: string, sql: string, parameters?: unknown[]) {
  const client = new pg.Client(url)
  await client.connect()
  return (await client.query(sql, parameters).finally(() => client.end())).rows
}

/** Makes an empty database on that server, and returns its URL. */
export async function newDatabase(server: string): Promise<string> {
  const name = `berth_${randomBytes(6).toString('hex')}`
  await query(server, `CREATE DATABASE ${name}`)
  return new URL(`/${name}`, server).href
}
