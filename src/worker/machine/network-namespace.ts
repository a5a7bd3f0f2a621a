import { spawn } from 'node:child_process'
import { once } from 'node:events'
import { closeSync, openSync } from 'node:fs'
import { text } from 'node:stream/consumers'
import { MACHINES_GID } from '../../runtimes/firecracker/jail.ts'
import type { Runtime } from '../../runtimes/runtime.ts'
import {
  GATEWAY_ADDRESS,
  GATEWAY_DNS_PORT,
  GATEWAY_LINK,
  GATEWAY_TCP_PORT,
  GUEST_ADDRESS,
  GUEST_MAC,
} from '../../wire/egress.ts'

const GATEWAY_MAC = '02:00:00:00:00:22'
const CLOSED_PORT = 9

/** gVisor takes the `eth0` end of a pair, and any other link that has an address. Firecracker opens a tap. */
const LINKS = {
  veth: `link add name eth0 address ${GUEST_MAC} type veth peer name ${GATEWAY_LINK} address ${GATEWAY_MAC}
link set dev ${GATEWAY_LINK} up
link set dev eth0 up
address add ${GUEST_ADDRESS}/30 dev eth0
route add default via ${GATEWAY_ADDRESS} dev eth0
route add ${GUEST_ADDRESS}/32 dev ${GATEWAY_LINK}
neighbour add ${GATEWAY_ADDRESS} lladdr ${GATEWAY_MAC} dev eth0`,
  tap: `tuntap add name ${GATEWAY_LINK} mode tap group ${MACHINES_GID}
link set dev ${GATEWAY_LINK} address ${GATEWAY_MAC} up
address add ${GATEWAY_ADDRESS}/30 dev ${GATEWAY_LINK}`,
}
type LinkKind = keyof typeof LINKS

export const linkFor = (runtime: Runtime): LinkKind => (runtime.dial ? 'tap' : 'veth')

/**
 * One link, and nothing that leads out of the namespace: whatever the guest sends is turned to the gateway's
 * listeners, and other UDP to a closed port, so that it fails at once.
 */
const setUp = (link: LinkKind) => `set -e
cd /proc/sys/net
echo 0 >ipv4/ip_forward
echo 0 >ipv4/conf/all/rp_filter
echo 0 >ipv4/conf/default/rp_filter
echo 1 >ipv4/conf/all/route_localnet
echo 0 >ipv4/icmp_ratemask
[ ! -d ipv6 ] || echo 1 >ipv6/conf/default/disable_ipv6
ip -batch - <<END
link set dev lo up
${LINKS[link]}
neighbour add ${GUEST_ADDRESS} lladdr ${GUEST_MAC} dev ${GATEWAY_LINK}
END
nft -f - <<END
table ip berth {
  chain from_guest {
    type nat hook prerouting priority dstnat
    iifname ${GATEWAY_LINK} meta l4proto tcp dnat to 127.0.0.1:${GATEWAY_TCP_PORT}
    iifname ${GATEWAY_LINK} udp dport 53 dnat to 127.0.0.1:${GATEWAY_DNS_PORT}
    iifname ${GATEWAY_LINK} meta l4proto udp dnat to 127.0.0.1:${CLOSED_PORT}
  }
}
END
[ ! -d ipv6 ] || echo 0 >ipv6/conf/lo/disable_ipv6
echo ready
read -r _ || :`

/** A namespace that lasts for as long as this is held, or a process is in it. It is mounted nowhere. */
export class NetworkNamespace implements Disposable {
  private constructor(private readonly fd: number) {}

  static async create(link: LinkKind = 'veth'): Promise<NetworkNamespace> {
    const child = spawn('unshare', ['--net', '--', 'sh', '-c', setUp(link)], {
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

  constructor(private readonly link: LinkKind) {}

  async take(link: LinkKind): Promise<NetworkNamespace> {
    if (link !== this.link) return NetworkNamespace.create(link)
    const spare = this.#spare
    this.#spare = undefined
    return (await spare) ?? NetworkNamespace.create(link)
  }

  replenish(): void {
    this.#spare ??= NetworkNamespace.create(this.link).catch(() => undefined)
  }
}
