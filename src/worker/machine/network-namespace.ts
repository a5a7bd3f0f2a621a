import { spawn } from 'node:child_process'
import { once } from 'node:events'
import { closeSync, openSync } from 'node:fs'
import { text } from 'node:stream/consumers'
import { GATEWAY_ADDRESS, GATEWAY_DNS_PORT, GATEWAY_TCP_PORT, GUEST_ADDRESS } from '../../wire/egress.ts'

const GUEST_MAC = '02:00:00:00:00:21'
const GATEWAY_MAC = '02:00:00:00:00:22'
const CLOSED_PORT = 9

/**
 * One link, whose `eth0` end the runtime takes for its guest. Nothing leads out of the namespace: whatever comes in
 * at `gateway` is turned to the gateway's listeners, and other UDP to a closed port, so that it fails at once.
 * That end has no address, or the runtime would take it too.
 */
const SET_UP = `set -e
cd /proc/sys/net
echo 0 >ipv4/ip_forward
echo 0 >ipv4/conf/all/rp_filter
echo 0 >ipv4/conf/default/rp_filter
echo 1 >ipv4/conf/all/route_localnet
echo 0 >ipv4/icmp_ratemask
[ ! -d ipv6 ] || echo 1 >ipv6/conf/default/disable_ipv6
ip -batch - <<END
link add name eth0 address ${GUEST_MAC} type veth peer name gateway address ${GATEWAY_MAC}
link set dev lo up
link set dev gateway up
link set dev eth0 up
address add ${GUEST_ADDRESS}/30 dev eth0
route add default via ${GATEWAY_ADDRESS} dev eth0
route add ${GUEST_ADDRESS}/32 dev gateway
neighbour add ${GATEWAY_ADDRESS} lladdr ${GATEWAY_MAC} dev eth0
neighbour add ${GUEST_ADDRESS} lladdr ${GUEST_MAC} dev gateway
END
nft -f - <<END
table ip berth {
  chain from_guest {
    type nat hook prerouting priority dstnat
    iifname gateway meta l4proto tcp dnat to 127.0.0.1:${GATEWAY_TCP_PORT}
    iifname gateway udp dport 53 dnat to 127.0.0.1:${GATEWAY_DNS_PORT}
    iifname gateway meta l4proto udp dnat to 127.0.0.1:${CLOSED_PORT}
  }
}
END
[ ! -d ipv6 ] || echo 0 >ipv6/conf/lo/disable_ipv6
echo ready
read -r _ || :`

/** A namespace that lasts for as long as this is held, or a process is in it. It is mounted nowhere. */
export class NetworkNamespace implements Disposable {
  private constructor(private readonly fd: number) {}

  static async create(): Promise<NetworkNamespace> {
    const child = spawn('unshare', ['--net', '--', 'sh', '-c', SET_UP], {
      env: { PATH: `${process.env.PATH}:/usr/sbin:/sbin` },
    })
    const failed = text(child.stderr).then((said) =>
      Promise.reject(new Error(`cannot set up a network: ${said.trim()}`)),
    )
    try {
      await Promise.race([once(child.stdout, 'data'), failed])
      return new NetworkNamespace(openSync(`/proc/${child.pid}/ns/net`, 'r'))
    } finally {
      child.stdin.end()
    }
  }

  /** By which other root processes can join it. */
  get path(): string {
    return `/proc/${process.pid}/fd/${this.fd}`
  }

  [Symbol.dispose](): void {
    closeSync(this.fd)
  }
}

/** Keeps one ready, as making it would otherwise add to every create and move. */
export class SpareNamespace {
  #spare: Promise<NetworkNamespace | undefined> | undefined

  async take(): Promise<NetworkNamespace> {
    const spare = this.#spare
    this.#spare = undefined
    return (await spare) ?? NetworkNamespace.create()
  }

  replenish(): void {
    this.#spare ??= NetworkNamespace.create().catch(() => undefined)
  }
}
