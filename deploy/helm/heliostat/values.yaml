rayCluster:
  # Required. Except in shadow mode, its own sidecar must be idle: see
  # examples/kuberay/chart-raycluster.yaml.
  name: ""
  # By default the release's.
  namespace: ""

image:
  # Required. Build deploy/image/Dockerfile and push it to your registry.
  repository: ""
  # By default the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

gcs:
  # By default NAME-head-svc.NAMESPACE.svc.cluster.local:6379.
  address: ""
  # With `authOptions`: the Secret that holds Ray's token, in the release's namespace.
  tokenSecret: ""
  tokenKey: auth_token
  # With `authOptions.enableK8sTokenAuth`: send a service account's token, and grant it `ray:write`.
  kubernetesAuth: false
  # With TLS: a Secret with tls.crt, tls.key and ca.crt, from the CA that Ray trusts.
  tlsSecret: ""

# The token for callers that may act, such as pausing scaling or draining a node.
token:
  # By default a Job makes one in the cluster, once, and it is kept across upgrades.
  existingSecret: ""
  key: token

# The token for people and for Prometheus, who may look but not act.
readToken:
  # By default a Job makes this one too.
  existingSecret: ""
  key: token

# Mutual TLS between the services. Other clients then need a certificate as well as a token.
tls:
  # Turn it off only if something else encrypts the traffic, such as a service mesh.
  enabled: true
  # By default the chart has its own CA, and renews the certificate. To use yours, name a Secret
  # with tls.crt, tls.key and ca.crt: see examples/kuberay/chart-certificate.yaml.
  existingSecret: ""

# active, scale-up-only or shadow. In shadow mode, leave Ray's own autoscaler in the sidecar.
mode: active

# A policy, in place of any that the RayCluster has. Changes need no restart.
policy: {}

llm:
  # Ray's dashboard, such as http://NAME-head-svc.NAMESPACE:8265, for the model registry to follow.
  # The telemetry service is then given Ray's token too.
  dashboardAddress: ""
  # Put the LLM usage tags in the GCS. Ray uploads them if its usage stats are on.
  writeUsageTags: false

# With gcs.tokenSecret or gcs.kubernetesAuth, Prometheus must send the read-only token.
metrics:
  enabled: true
  port: 44217
  # These two need the Prometheus operator. Give them the labels that your Prometheus selects.
  podMonitor:
    # It sends the token if one is needed. Name your Prometheus in networkPolicy.scrapers too.
    enabled: false
    labels: {}
  prometheusRule:
    # The alerts cover every cluster that a Prometheus scrapes, so one release is enough.
    enabled: false
    labels: {}

# Permissions of the instances service that scaling can do without. Shadow mode gets no writes.
rbac:
  # Read and write events, and read Kueue's Workloads.
  eventsAndQueues: true
  # Delete the idle pods of a worker group that was removed from a RayCluster that has no
  # single-host group left. Kubernetes cannot limit this to one cluster's pods, so it holds for the
  # RayCluster's whole namespace.
  deletePods: true

networkPolicy:
  enabled: true
  # NetworkPolicy peers that may call the services. `kubectl exec` and `port-forward` need none.
  clients: []
  # Peers that may read the metrics, such as your Prometheus.
  scrapers: []

# Each service also takes `args`, `env`, `nodeSelector`, `tolerations` and `affinity`.
# The last three replace those below.
state:
  resources:
    requests: {cpu: 100m, memory: 128Mi}
    limits: {cpu: "1", memory: 512Mi}

autoscaler:
  # One holds the Lease and acts. The others stand by.
  replicas: 2
  resources:
    requests: {cpu: 250m, memory: 256Mi}
    limits: {cpu: "2", memory: 1Gi}

instances:
  resources:
    requests: {cpu: 100m, memory: 192Mi}
    limits: {cpu: "1", memory: 512Mi}
  # The journal. Without a claim it lasts as long as the pod.
  persistence:
    enabled: true
    existingClaim: ""
    storageClass: ""
    size: 1Gi

telemetry:
  resources:
    requests: {cpu: 50m, memory: 96Mi}
    limits: {cpu: 500m, memory: 256Mi}
  # The history.
  persistence:
    enabled: true
    existingClaim: ""
    storageClass: ""
    size: 1Gi

# For all four services.
logLevel: info
env: []

# For the services and for the Job that fills the Secrets.
podLabels: {}
podAnnotations: {}
priorityClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
# Set the three ids to null where the platform assigns them.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 1000
  runAsGroup: 1000
  fsGroup: 1000
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
