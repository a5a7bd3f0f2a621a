# Required: the address that clients use, such as https://sandboxes.example.com
publicUrl: ""

image:
  # Required: where you pushed the image built from deploy/Containerfile.
  repository: ""
  # By default, the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

database:
  # Required: a Secret that holds a postgres:// URL under `key`.
  secret: ""
  key: url

store:
  # Required: s3://BUCKET or s3://BUCKET/PREFIX
  url: ""
  region: us-east-1
  # For any S3 server but Amazon's.
  endpoint: ""
  # Required: a Secret with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.
  secret: ""

# A Secret with BERTH_MASTER_KEY, BERTH_OPERATOR_KEY, BERTH_JOIN_TOKEN and BERTH_TRUST_KEY. Without one, the chart makes
# them once. `helm template`, and so Argo CD, cannot see what was made before, and needs this set.
existingSecret: ""

# A kubernetes.io/tls Secret. Without one, replicas serve plain HTTP, and a proxy in front must end TLS.
tlsSecret: ""

service:
  type: ClusterIP
  port: 80
  annotations: {}

control:
  replicas: 2
  # How long a stopping replica waits for its clients' requests.
  drainSeconds: 20
  resources:
    requests: { cpu: 250m, memory: 256Mi }
  # More flags for `berth control`.
  args: []
  env: []
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []

worker:
  replicas: 2
  # Sandboxes in each pod. They all count against the pod's resources.
  slots: 40
  # gvisor or firecracker. By default, Firecracker where a guest boots.
  runtime: ""
  # How long a stopping pod has to move or pause its sandboxes, or to wait out an outage. Any that remain are lost.
  drainSeconds: 600
  resources:
    requests: { cpu: "1", memory: 4Gi }
  # Holds what a worker builds or fetches as it starts. By default an emptyDir; a hostPath keeps it for the node's next pod.
  cacheVolume: {}
  # More flags for `berth worker`.
  args: []
  env: []
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
