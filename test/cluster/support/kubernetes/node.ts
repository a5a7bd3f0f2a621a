import { generateKeyPairSync, randomUUID } from 'node:crypto'
import { existsSync, mkdirSync, readFileSync, writeFileSync } from 'node:fs'
import { dirname, join } from 'node:path'
import { until } from '../../../support/until.ts'
import { nodePrograms } from './programs.ts'
import * as settings from './settings.ts'

const { NODE_ADDRESS, POD_RANGE, SERVICE_RANGE } = settings
const FOLDER = '/var/lib/node'
const KUBECONFIG = join(FOLDER, 'kubeconfig')
const ETCD = 'http://127.0.0.1:2379'

/** Puts a command on a machine of its own, and ends it all if this process does. */
export const APART = ['setpriv', '--pdeathsig=TERM', join(import.meta.dir, 'apart.sh')]

function write(name: string, content: string | object): string {
  const path = join(FOLDER, name)
  mkdirSync(dirname(path), { recursive: true })
  writeFileSync(path, typeof content === 'string' ? content : JSON.stringify(content), { mode: 0o600 })
  return path
}

/** A real Kubernetes of one node, for a process that was started with `APART`. It ends with that process. */
export class KubernetesNode {
  readonly #daemons = new Map<string, Bun.Subprocess>()

  private constructor(private readonly env: Record<string, string | undefined>) {}

  /** Gives it its address, at which other servers can start while it boots. */
  static async create(): Promise<KubernetesNode> {
    if (!readFileSync('/proc/1/cmdline', 'utf8').includes('apart.sh'))
      throw new Error('a node would change this machine, and so starts only under apart.sh')
    const node = new KubernetesNode({ PATH: (await nodePrograms()).path, HOME: FOLDER, KUBECONFIG })
    await node.#network()
    return node
  }

  /** `images` is an OCI layout. */
  async boot(images: string): Promise<void> {
    await Promise.all([this.#controlPlane(), this.#containerd((await nodePrograms()).networkPlugins, images)])
    await this.#kubelet()
  }

  /** Runs one of the node's programs to its end. */
  async attempt(...command: string[]): Promise<{ code: number; stdout: string; stderr: string }> {
    const child = Bun.spawn(command, { env: this.env, stderr: 'pipe' })
    const [code, stdout, stderr] = await Promise.all([child.exited, child.stdout.text(), child.stderr.text()])
    return { code, stdout, stderr }
  }

  async run(...command: string[]): Promise<string> {
    const { code, stdout, stderr } = await this.attempt(...command)
    if (code !== 0) throw new Error(`${command.join(' ')} failed:\n${stdout}${stderr}`)
    return stdout
  }

  async #network(): Promise<void> {
    const links = `link set lo up
      link add node type bridge
      address add ${NODE_ADDRESS}/24 dev node
      link set node up
      route add ${SERVICE_RANGE} dev node`
    await this.run('ip', '-batch', write('links', links))
  }

  async #controlPlane(): Promise<void> {
    const token = randomUUID()
    const { privateKey } = generateKeyPairSync('rsa', { modulusLength: 2048 })
    const key = write('accounts.key', privateKey.export({ type: 'pkcs8', format: 'pem' }).toString())
    const authority = join(FOLDER, 'apiserver.crt')
    write('kubeconfig', settings.kubeconfig(authority, token))
    this.#start('etcd', { 'data-dir': join(FOLDER, 'etcd'), 'unsafe-no-fsync': true })
    this.#start('kube-apiserver', {
      'etcd-servers': ETCD,
      'cert-dir': FOLDER,
      'advertise-address': NODE_ADDRESS,
      'service-cluster-ip-range': SERVICE_RANGE,
      'token-auth-file': write('tokens.csv', `${token},admin,admin,system:masters\n`),
      'authorization-mode': 'RBAC',
      'service-account-issuer': 'https://kubernetes.default.svc',
      'service-account-key-file': key,
      'service-account-signing-key-file': key,
      'allow-privileged': true,
      'kubelet-preferred-address-types': 'InternalIP',
    })
    await this.#ready('kubectl', 'get', '--raw=/readyz')
    const alone = { kubeconfig: KUBECONFIG, 'leader-elect': false, 'secure-port': 0 }
    this.#start('kube-scheduler', alone)
    this.#start('kube-controller-manager', {
      ...alone,
      'root-ca-file': authority,
      'flex-volume-plugin-dir': settings.kubelet.volumePluginDir,
    })
  }

  async #containerd(networkPlugins: string, images: string): Promise<void> {
    const networkFolder = dirname(write('network/pods.conflist', settings.podNetwork))
    this.#start('containerd', { config: write('containerd.toml', settings.containerd(networkPlugins, networkFolder)) })
    await this.#ready('ctr', 'version')
    const load = 'tar -C "$1" -c . | ctr --namespace=k8s.io images import --base-name "$2" -'
    await this.run('sh', '-c', load, '-', images, settings.IMAGE)
  }

  async #kubelet(): Promise<void> {
    const kubeconfig = KUBECONFIG
    this.#start('kubelet', { kubeconfig, config: write('kubelet.json', settings.kubelet), 'node-ip': NODE_ADDRESS })
    // The size of the connection table is the whole kernel's, and 0 leaves it alone.
    const proxy = { 'proxy-mode': 'nftables', 'cluster-cidr': POD_RANGE, 'conntrack-max-per-core': 0 }
    this.#start('kube-proxy', { kubeconfig, ...proxy })
    this.#start('coredns', { conf: write('Corefile', settings.coredns(kubeconfig)) })
    await this.#ready('kubectl', 'wait', '--for=condition=Ready', '--timeout=1s', 'node/node')
  }

  #start(program: string, flags: Record<string, string | number | boolean>): void {
    const args = Object.entries(flags).map(([name, value]) => `--${name}=${value}`)
    const logged = ['sh', '-c', 'exec "$@" >"$0" 2>&1', `/var/log/${program}.log`]
    const child = Bun.spawn([...logged, program, ...args], { env: this.env })
    child.unref()
    this.#daemons.set(program, child)
  }

  /** Waits for the command to succeed. A failure quotes the log of a daemon that has ended, or else of them all. */
  async #ready(...command: string[]): Promise<void> {
    const ended = () => [...this.#daemons].filter(([, child]) => child.exitCode !== null).map(([name]) => name)
    const isSettled = async () => ended().length > 0 || (await this.attempt(...command)).code === 0
    if ((await until(isSettled, { ms: 180_000 }).catch(() => false)) && ended().length === 0) return
    const logs = (ended().length > 0 ? ended() : [...this.#daemons.keys()]).map((name) => `/var/log/${name}.log`)
    throw new Error(`the node did not start:\n${await this.run('tail', '-v', ...logs.filter(existsSync))}`)
  }
}
