import { createHash, hkdfSync } from 'node:crypto'
import { z } from 'zod'
import type { Clock } from '../common/clock.ts'
import { BerthError } from '../common/errors.ts'
import { parse } from '../common/parse.ts'
import { generateAuthority } from './certificates.ts'
import { advanced, begun, stageOf } from './rotation.ts'
import { seal, unseal } from './sealing.ts'
import { generateSecrets, generateSigningKey, Secrets, Signer } from './signer.ts'
import type { Database } from './store/schema.ts'
import { readSetting, settleSetting, swapSetting } from './store/settings.ts'

const SETTING = 'keys'
/** Past the versions that other workers may hold too. A fixed step, so that no worker's word can use them all up. */
const LEAP = 1_000_000
const Authority = z.object({ cert: z.string(), key: z.string() })

const Keys = z.object({
  format: z.literal(1, 'they were written by a newer Berth'),
  secrets: Secrets,
  clusterAuthority: Authority,
  guestAuthority: Authority,
})
export type Keys = z.infer<typeof Keys>

const sealingKey = (masterKey: string) => Buffer.from(hkdfSync('sha256', masterKey, '', 'berth keys', 32))

export function openKeys(sealed: string, masterKey: string): Keys {
  let text: string
  try {
    text = unseal(sealed, sealingKey(masterKey))
  } catch {
    throw new BerthError('invalid_argument', "the master key is not the one that sealed this database's keys")
  }
  return parse(Keys, JSON.parse(text), "the database's keys")
}

const generateKeys = async (): Promise<Keys> => ({
  format: 1,
  secrets: generateSecrets(),
  clusterAuthority: await generateAuthority(),
  guestAuthority: await generateAuthority('Berth gateway'),
})

/** An installation's secret keys. Replicas share them through the database, sealed by a master key that is not in it. */
export class Keyring {
  readonly signer: Signer
  keys: Keys

  private constructor(
    private readonly db: Database,
    private readonly masterKey: string,
    private readonly clock: Clock,
    private sealed: string,
  ) {
    this.keys = openKeys(sealed, masterKey)
    this.signer = new Signer(this.keys.secrets)
  }

  static async open(db: Database, masterKey: string, clock: Clock): Promise<Keyring> {
    const generate = async () => seal(JSON.stringify(await generateKeys()), sealingKey(masterKey))
    return new Keyring(db, masterKey, clock, await settleSetting(db, SETTING, generate))
  }

  get clusterId(): string {
    return createHash('sha256').update(this.keys.clusterAuthority.cert).digest('hex').slice(0, 32)
  }

  async status() {
    await this.refresh()
    const { secrets } = this.keys
    const published = Object.keys(this.signer.bundle.keys)
    return { stage: stageOf(secrets), version: secrets.version, signing: secrets.keys.at(-1)?.id, published }
  }

  /** Takes up what another replica has changed. */
  async refresh(): Promise<void> {
    const asked = this.sealed
    const sealed = await readSetting(this.db, SETTING)
    // If it has changed here meanwhile, this answer may be the older.
    if (sealed && sealed !== asked && this.sealed === asked) this.#adopt(sealed)
  }

  rotate(): Promise<void> {
    return this.#change((secrets) => begun(secrets, generateSigningKey()))
  }

  /** Takes a rotation as far as it can go just now. Any replica may. */
  advance(): Promise<void> {
    const now = Math.round(this.clock.now())
    const oldest = (rows: { key_version: number }[]) => Math.min(...rows.map((row) => row.key_version))
    return this.#change(async (secrets) => {
      if (stageOf(secrets) === 'settled') return undefined
      const replicas = await this.db
        .selectFrom('replicas')
        .select('key_version')
        .where('alive_until', '>', now)
        .execute()
      const workers = await this.db.selectFrom('workers').select('key_version').where('lease_ends', '>', now).execute()
      return advanced(secrets, { replicas: oldest(replicas), receivers: oldest(workers) }, now)
    })
  }

  /** A worker takes only a later bundle than its own, which after a restore from backup the database's may not be. */
  async surpass(version: number): Promise<void> {
    if (version <= this.keys.secrets.version) return
    await this.#change((secrets) =>
      version > secrets.version ? { ...secrets, version: secrets.version + LEAP } : undefined,
    )
  }

  async #change(step: (secrets: Secrets) => Promise<Secrets | undefined> | Secrets | undefined): Promise<void> {
    for (;;) {
      await this.refresh()
      const [before, keys] = [this.sealed, this.keys]
      const secrets = await step(keys.secrets)
      if (!secrets) return
      const sealed = seal(JSON.stringify({ ...keys, secrets }), sealingKey(this.masterKey))
      if (await swapSetting(this.db, SETTING, before, sealed)) return this.refresh()
    }
  }

  #adopt(sealed: string): void {
    this.keys = openKeys(sealed, this.masterKey)
    this.sealed = sealed
    this.signer.load(this.keys.secrets)
  }
}
