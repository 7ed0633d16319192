rayCluster:
  # Required. Its own sidecar must be idle: see examples/kuberay/chart-raycluster.yaml.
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

# The token that every call to a service must carry.
token:
  # By default one is generated and kept across upgrades. Tools that render with `helm template`
  # cannot read it back and would make a new one each time, so with those name your own.
  existingSecret: ""
  key: token

# active, scale-up-only or shadow. In shadow mode, leave Ray's own autoscaler in the sidecar.
mode: active

# A policy, in place of the RayCluster's `heliostat/policy` annotation. Changes need no restart.
policy: {}

llm:
  # Ray's dashboard, such as http://NAME-head-svc.NAMESPACE:8265, for the model registry to follow.
  # The telemetry service is then given Ray's token too.
  dashboardAddress: ""
  # Put the LLM usage tags in the GCS. Ray uploads them if its usage stats are on.
  writeUsageTags: false

metrics:
  enabled: true
  port: 44217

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
