import { type ChildProcess, spawn } from 'node:child_process'
import { randomBytes } from 'node:crypto'
import { once } from 'node:events'
import { mkdtempSync, openSync, readFileSync, rmSync, writeFileSync } from 'node:fs'
import { tmpdir } from 'node:os'
import { join } from 'node:path'
import { SECOND } from '../../../src/common/limits.ts'
import { Bucket } from '../../../src/storage/bucket.ts'
import { S3Requests } from '../../../src/storage/s3-requests.ts'
import { s3Settings } from '../../../src/storage/s3-settings.ts'
import { until } from '../../support/until.ts'
import { fromCondaForge } from './programs.ts'

const BUCKET = 'berth'
/** For this long after it first answers, SeaweedFS may take one write and then hold up the next. */
const WARM_UP = 16 * SECOND

/** Needs the network the first time, so it must be called before a test enters its namespace. */
export const installS3 = async () => join(await fromCondaForge('seaweedfs'), 'weed')

interface Place {
  host?: string
  port?: number
  /** A command that execs its arguments in the test's network namespace, if this process is not in it. */
  wrapper?: string[]
}

/**
 * A real S3 server, SeaweedFS, with one bucket. It needs a network namespace of the test's own, with loopback up: its
 * parts talk there without credentials, on the four ports from `port` and those 10,000 higher.
 */
export class S3Server {
  /** For `--store`. */
  readonly store = `s3://${BUCKET}`
  readonly env: Record<'AWS_ENDPOINT_URL' | 'AWS_REGION' | 'AWS_ACCESS_KEY_ID' | 'AWS_SECRET_ACCESS_KEY', string>
  readonly #folder = mkdtempSync(join(tmpdir(), 'berth-s3-'))
  readonly #place: Required<Place>
  #process: ChildProcess | undefined

  constructor({ host = '127.0.0.1', port = 8333, wrapper = [] }: Place = {}) {
    this.#place = { host, port, wrapper }
    const [accessKey, secretKey] = [randomBytes(8).toString('hex'), randomBytes(20).toString('hex')]
    this.env = {
      AWS_ENDPOINT_URL: `http://${host}:${port}`,
      AWS_REGION: 'us-east-1',
      AWS_ACCESS_KEY_ID: accessKey,
      AWS_SECRET_ACCESS_KEY: secretKey,
    }
    const identity = { name: 'berth', credentials: [{ accessKey, secretKey }], actions: ['Admin'] }
    writeFileSync(join(this.#folder, 's3.json'), JSON.stringify({ identities: [identity] }))
  }

  static start(place?: Place): Promise<S3Server> {
    return new S3Server(place).start()
  }

  /** Returns once it takes writes. A later start has the same address, keys and data. */
  async start(): Promise<this> {
    const { host, port, wrapper } = this.#place
    const flags = {
      dir: '/tmp',
      ip: '127.0.0.1',
      s3: true,
      's3.ip.bind': host,
      's3.port': port,
      's3.port.iceberg': 0,
      's3.config': '/tmp/s3.json',
      'filer.port': port + 1,
      'volume.port': port + 2,
      'volume.max': 64,
      'master.port': port + 3,
      'master.electionTimeout': '500ms',
      'master.heartbeatInterval': '50ms',
      'master.telemetry': false,
    }
    const options = Object.entries(flags).map(([name, value]) => `-${name}=${value}`)
    // Its parts meet at sockets in /tmp that are named by port, where two servers would mistake each other's for theirs.
    const apart = ['unshare', '--mount', 'sh', '-c', 'mount --bind "$0" /tmp && exec "$@"', this.#folder]
    const [command = '', ...args] = [...wrapper, ...apart, await installS3(), '-logtostderr', 'server', ...options]
    const log = join(this.#folder, 'log')
    const output = openSync(log, 'a')
    const env = { PATH: process.env.PATH }
    const child = spawn(command, args, { cwd: this.#folder, env, stdio: ['ignore', output, output] })
    this.#process = child
    const requests = new S3Requests(s3Settings(this.store, this.env))
    let warmAt = Infinity
    const tryWriting = async () => {
      await requests.send({ method: 'PUT', path: '' }, ({ status }) => status === 409)
      warmAt = Math.min(warmAt, Date.now() + WARM_UP)
      await this.bucket().put('ready', Buffer.from('yes'))
      await this.bucket().remove('ready')
      return Date.now() > warmAt
    }
    await until(
      () => {
        if (child.exitCode !== null) throw new Error(`SeaweedFS ended:\n${readFileSync(log, 'utf8').slice(-4000)}`)
        return tryWriting().catch(() => false)
      },
      { ms: 180_000 },
    )
    return this
  }

  bucket(store = this.store): Bucket {
    return new Bucket(s3Settings(store, this.env))
  }

  /** Connections are refused from now on. */
  async stop(): Promise<void> {
    const child = this.#process
    this.#process = undefined
    if (!child || child.exitCode !== null || child.signalCode) return
    child.kill('SIGKILL')
    await once(child, 'exit')
  }

  /** Connections are accepted and never answered, until the result is disposed of. */
  hang(): Disposable {
    this.#process?.kill('SIGSTOP')
    return { [Symbol.dispose]: () => this.#process?.kill('SIGCONT') }
  }

  async close(): Promise<void> {
    await this.stop()
    rmSync(this.#folder, { recursive: true })
  }
}
