// These addresses exist only inside the node's own network namespace.
export const NODE_ADDRESS = '198.18.0.1'
export const POD_RANGE = '198.18.1.0/24'
export const SERVICE_RANGE = '198.18.2.0/24'
const API_SERVER = `https://${NODE_ADDRESS}:6443`
export const IMAGE = 'localhost/berth'
/** The network plugin hands out the address after the one in this file. */
export const LAST_POD_ADDRESS = '/var/lib/cni/networks/pods/last_reserved_ip.0'

export const kubeconfig = (authority: string, token: string) => ({
  apiVersion: 'v1',
  kind: 'Config',
  clusters: [{ name: 'test', cluster: { server: API_SERVER, 'certificate-authority': authority } }],
  users: [{ name: 'admin', user: { token } }],
  contexts: [{ name: 'test', context: { cluster: 'test', user: 'admin' } }],
  'current-context': 'test',
})

export const podNetwork = {
  cniVersion: '0.4.0',
  name: 'pods',
  plugins: [{ type: 'ptp', ipam: { type: 'host-local', subnet: POD_RANGE, routes: [{ dst: '198.18.0.0/16' }] } }],
}

/** Root may lack CAP_SYS_RESOURCE, and so be unable to lower an OOM score. */
export const containerd = (networkPlugins: string, networkFolder: string) => `version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "${IMAGE}:pause"
restrict_oom_score_adj = true
disable_apparmor = true
cni = { bin_dir = "${networkPlugins}", conf_dir = "${networkFolder}" }
`

export const kubelet = {
  apiVersion: 'kubelet.config.k8s.io/v1beta1',
  kind: 'KubeletConfiguration',
  authentication: { anonymous: { enabled: true }, webhook: { enabled: false } },
  authorization: { mode: 'AlwaysAllow' },
  cgroupDriver: 'cgroupfs',
  clusterDNS: [NODE_ADDRESS],
  clusterDomain: 'cluster.local',
  resolvConf: '',
  failSwapOn: false,
  makeIPTablesUtilChains: false,
  oomScoreAdj: 0,
  volumePluginDir: '/var/lib/kubelet/volume-plugins',
  evictionHard: { 'memory.available': '50Mi' },
  imageGCHighThresholdPercent: 100,
}

/** It answers for the cluster's names, and forwards nothing. */
export const coredns = (kubeconfigFile: string) => `. {
  bind ${NODE_ADDRESS}
  kubernetes cluster.local {
    kubeconfig ${kubeconfigFile} test
  }
}
`
