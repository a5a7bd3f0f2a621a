import { writeFileSync } from 'node:fs'
import { tmpdir } from 'node:os'
import { join } from 'node:path'
import { setUpMachine } from '../../../support/machine-set-up.ts'
import { Server } from '../../../support/server.ts'
import { until } from '../../../support/until.ts'
import { Postgres } from '../postgres.ts'
import { S3Server } from '../s3.ts'
import { KubernetesNode } from './node.ts'
import { IMAGE, NODE_ADDRESS } from './settings.ts'

const CHART = join(import.meta.dir, '../../../../deploy/helm/berth')
export const NAMESPACE = 'sandboxes'
const VALUES = join(tmpdir(), 'values.json')
const PORT = 7480
const small = { requests: { cpu: '200m', memory: '64Mi' } }

const valuesFor = (s3: S3Server) => ({
  publicUrl: 'http://berth.test',
  image: { repository: IMAGE, tag: 'test', pullPolicy: 'Never' },
  service: { port: PORT },
  database: { secret: 'database' },
  store: { url: s3.store, endpoint: s3.env.AWS_ENDPOINT_URL, secret: 'store' },
  control: { resources: small, args: ['--lease-seconds=15'] },
  worker: {
    resources: small,
    slots: 2,
    drainSeconds: 20,
    runtime: 'gvisor',
    cacheVolume: { hostPath: { path: '/var/lib/berth-cache' } },
  },
})

/** The pods can reach no Debian mirror, so they must find the base template in the bucket. */
async function seededStore(): Promise<S3Server> {
  const s3 = await S3Server.start({ host: NODE_ADDRESS })
  Object.assign(process.env, s3.env)
  await setUpMachine(s3.store)
  return s3
}

/** The chart, installed as `berth` on a node of its own, with PostgreSQL and S3 beside it. */
export class Release {
  /** A client's view, through the Service. */
  readonly server = new Server()

  private constructor(
    readonly node: KubernetesNode,
    readonly databaseUrl: string,
  ) {}

  static async install(): Promise<Release> {
    const node = await KubernetesNode.create()
    const [postgres, s3] = await Promise.all([
      Postgres.start({ host: NODE_ADDRESS }),
      seededStore(),
      node.boot(process.env.BERTH_TEST_IMAGES ?? ''),
    ])

    const release = new Release(node, postgres.urlOf())
    await release.kubectl('create', 'namespace', NAMESPACE)
    await release.createSecret('database', { url: release.databaseUrl })
    const { AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY } = s3.env
    await release.createSecret('store', { AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY })
    writeFileSync(VALUES, JSON.stringify(valuesFor(s3)))
    await release.helm('install', '--wait').catch(async (error) => {
      throw new Error(`${error.message}\n${await release.kubectl('get', 'pods')}\n${await release.logs()}`)
    })
    const url = `http://${(await release.get('service/berth')).spec.clusterIP}:${PORT}`
    Object.assign(release.server, { url, key: (await release.keys()).BERTH_OPERATOR_KEY })
    await release.server.healthy()
    return release
  }

  helm(verb: string, ...args: string[]): Promise<string> {
    return this.node.run('helm', verb, 'berth', CHART, '--namespace', NAMESPACE, '--values', VALUES, ...args)
  }

  kubectl(...args: string[]): Promise<string> {
    return this.node.run('kubectl', '--namespace', NAMESPACE, ...args)
  }

  async get(resource: string) {
    return JSON.parse((await this.kubectl('get', resource, '--ignore-not-found', '--output=json')) || 'null')
  }

  createSecret(name: string, data: Record<string, string>): Promise<string> {
    const literals = Object.entries(data).map(([key, value]) => `--from-literal=${key}=${value}`)
    return this.kubectl('create', 'secret', 'generic', name, ...literals)
  }

  async keys(): Promise<Record<string, string>> {
    const { data } = await this.get('secret/berth-keys')
    return Object.fromEntries(Object.entries<string>(data).map(([name, value]) => [name, atob(value)]))
  }

  /** The pod, once it is ready and `isMeant`. */
  pod(name: string, isMeant = (_: Pod) => true): Promise<Pod> {
    const look = async () => {
      const { metadata, status } = (await this.get(`pod/${name}`)) ?? {}
      const [container] = status?.containerStatuses ?? []
      if (container?.ready && !metadata.deletionTimestamp) {
        const id = container.containerID.replace('containerd://', '')
        const pod = { uid: metadata.uid, address: status.podIP, container: id, restarts: container.restartCount }
        if (isMeant(pod)) return pod
      }
      await Bun.sleep(500)
    }
    return until(look, { ms: 300_000 })
  }

  /** Of the containers that the kubelet still knows. */
  logs(): Promise<string> {
    return this.node.run('sh', '-c', 'tail -v -n 200 /var/log/pods/*/*/*.log')
  }
}

export interface Pod {
  uid: string
  address: string
  container: string
  restarts: number
}
