# A release is either the four services that scale one RayCluster, or a hub: see `hub` below.

rayCluster:
  # Required, but for a hub. Except in shadow mode, its own sidecar must be idle: see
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

# The hub that this cluster reports to. Only the telemetry pod calls it.
reportTo:
  # Such as heliostat-hub.heliostat.svc:7464.
  address: ""
  # The `ca.crt` of the hub's TLS Secret, as PEM, or in base64 as the Secret holds it.
  ca: ""
  # For a hub with `tls.enabled: false`.
  plaintext: false
  # By default the pod sends its service account's token, which holds only for the release's
  # namespace. If the RayCluster is in another, or the hub is outside this Kubernetes cluster, name
  # a Secret that holds the hub's token.
  tokenSecret: ""
  tokenKey: token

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
# A hub's clients need only its CA.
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

# On a hub, or with gcs.tokenSecret or gcs.kubernetesAuth, Prometheus must send the read-only token.
metrics:
  enabled: true
  # A hub always uses 7465.
  port: 44217
  # These two need the Prometheus operator. Give them the labels that your Prometheus selects.
  podMonitor:
    # It sends the token if one is needed. Name your Prometheus in networkPolicy.scrapers too.
    enabled: false
    labels: {}
  prometheusRule:
    # The alerts cover every cluster that a Prometheus scrapes, so one release is enough.
    # A hub has alerts of its own.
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
  # A hub also admits the head pods and telemetry pods of every namespace.
  clients: []
  # Peers that may read the metrics, such as your Prometheus.
  scrapers: []
  # Peers that may open the web page, such as your Ingress controller or single-sign-on proxy.
  uiClients: []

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

# One view of many clusters, and costs that outlast them: see examples/kuberay/hub-values.yaml.
hub:
  # Install a hub in place of the four services.
  enabled: false
  # The default policy, under each cluster's own. Changes need no restart.
  policy: {}
  # The content of the budgets file. Changes need no restart.
  budgets: {}
  # A Secret with the readers file, which has tokens that are limited to namespaces.
  readers:
    existingSecret: ""
    key: readers.yaml
  # More DNS names or IPs for the certificate, such as a load balancer's.
  extraHosts: []
  # Gives Heliostat to each new RayCluster in a namespace with the label heliostat/hub=RELEASE.
  admissionPolicy:
    # It needs Kubernetes 1.36, or 1.32 with the feature gate MutatingAdmissionPolicy.
    enabled: true
    # v1, v1beta1 or v1alpha1. By default the newest that the API server has.
    apiVersion: ""
  resources:
    requests: {cpu: 500m, memory: 512Mi}
    limits: {cpu: "2", memory: 1Gi}
  # `helm uninstall` keeps this claim, and an install under the same name uses it again.
  persistence:
    enabled: true
    existingClaim: ""
    storageClass: ""
    size: 20Gi

# The read-only web page, `heliostat ui`. It runs only beside a hub, and asks readers for a token.
ui:
  enabled: true
  replicas: 1
  ingress:
    # Name your Ingress controller in networkPolicy.uiClients too.
    enabled: false
    host: ""
    className: ""
    annotations: {}
    # Turn it off only if HTTPS is set up in another way, since readers send tokens.
    tls: true
    # By default the controller's own certificate.
    tlsSecret: ""
  # Other names by which readers reach the page, such as your proxy's.
  extraHosts: []
  # Behind a single-sign-on proxy, readers need no token.
  proxy:
    # Naming it turns that on. The proxy must send this secret with each request, in the header
    # X-Heliostat-Proxy-Secret or as the basic-auth password.
    secret:
      existingSecret: ""
      key: secret
    # What those readers may see. By default the read-only token, which sees every namespace.
    token:
      existingSecret: ""
      key: token
  # It encrypts readers' cookies. By default a Job makes it.
  cookieKey:
    existingSecret: ""
    key: key
  resources:
    requests: {cpu: 50m, memory: 128Mi}
    limits: {cpu: "1", memory: 512Mi}

# For every service, but not for the web page.
logLevel: info
env: []

# For the services, the web page and the Job that fills the Secrets.
podLabels: {}
podAnnotations: {}
priorityClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
# These meet the `restricted` Pod Security level.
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
