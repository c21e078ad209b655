model:
  # Required, unless `models` has one. A name on the Hugging Face hub, an s3:// or gs:// folder,
  # or a folder in the pod, such as /models/my-model.
  name: ""
  # Pin a commit. A cache that holds a branch is never refreshed.
  revision: ""
  # The model's names in the API. Default: model.name.
  servedNames: []
  # Longest prompt plus output. 0: the model's own.
  maxLength: 0
  dtype: auto
  # fp8, int8 or int4 rounds a 16-bit checkpoint as it loads. A quantised one needs no setting.
  quantization: ""
  # fp8 halves the KV pools and every hand-off. auto: model.dtype.
  kvCacheDtype: auto
  # Keep the KV that a sliding window has passed, to exchange KV with nodes of release 0.1.
  keepWholeWindows: false
  # Another hub name or folder for the tokenizer, and its revision.
  tokenizer: ""
  tokenizerRevision: ""
  # Whose model code runs: auto, batonkv or transformers.
  impl: auto
  # Routers and nodes download and run the Python files that come with the model.
  trustRemoteCode: false
  # Values in place of those in config.json.
  overrides: {}
  # Take no images, and load no vision tower.
  textOnly: false
  # For embedders, rerankers and classifiers whose files do not say enough. See docs/embeddings.md.
  runner: auto
  convert: auto
  poolerConfig: {}
  # How long a pod may take to download, load and warm up before it is restarted.
  startupSeconds: 3600
  # For a gated model.
  token:
    existingSecret: ""
    key: token

# More models behind the same routers, each with its own nodes (docs/several-models.md). An entry
# has the shape of this file, and what it sets holds for that model:
#   - model: { name: Qwen/Qwen3-1.7B, servedNames: [fast] }
#     decode: { replicas: 2 }
models: []

# Images in requests, for a model that takes them.
media:
  # Hosts that routers may fetch an image's URL from. Without any, only data URLs work.
  allowedDomains: []
  # Images in one prompt, and pixels in one image. 0: 64, and 50 million.
  maxImages: 0
  maxPixels: 0

# The volume at /models. With neither `create` nor `existingClaim`, each pod downloads its own copy.
modelCache:
  # The claim outlives the release. On more than one machine it must be ReadWriteMany.
  create: false
  size: 300Gi
  storageClass: ""
  accessMode: ReadWriteMany
  existingClaim: ""
  readOnly: false
  # Without a claim, each node pod requests this much of its machine's disk. Make it at least the
  # size of the weights. "": no request.
  downloadSize: 20Gi

# No public image exists. Build the Dockerfile's targets, push them, and name the repository here.
image:
  repository: batonkv
  pullPolicy: IfNotPresent
  pullSecrets: []
  # Default tags: VERSION-gpu (VERSION-cpu without GPUs) and VERSION-router. A digest wins.
  node: { tag: "", digest: "" }
  router: { tag: "", digest: "" }

# Clients must send this key. Without one, whoever reaches the Service may use the model.
apiKey:
  existingSecret: ""
  key: api-key

# A Secret with the file of tenants (docs/tenants.md). Routers follow its changes with no restart.
tenants:
  existingSecret: ""
  key: tenants.yaml

# A Secret with the URL of a persistent Redis of your own, for stored and background responses
# (docs/stored-responses.md). The chart's Redis will not do: it evicts, and has no disk.
responseStore:
  existingSecret: ""
  key: redis-url
  expirySeconds: 86400

# Secrets of the type kubernetes.io/tls (docs/tls.md). Pods follow their renewals with no restart.
# With this one, routers serve HTTPS.
tls:
  existingSecret: ""
# With this one, which also has ca.crt, routers and nodes speak mutual TLS.
clusterTls:
  existingSecret: ""

# Routers and nodes show this to each other. Without one, the first router makes one.
clusterSecret:
  existingSecret: ""
  key: cluster-secret

gpu:
  enabled: true
  # Each pod requests one for each of its ranks.
  resource: nvidia.com/gpu

# LoRA adapters (docs/adapters.md).
adapters:
  # Any volume source, such as `persistentVolumeClaim: { claimName: adapters }`. Routers and nodes
  # get it at /adapters, read-only.
  volume: {}
  # A folder in those pods, such as /adapters. Each folder in it is an adapter, loaded on demand.
  directory: ""
  # Of those: how many a node holds at once, and their highest rank.
  maxLoaded: 16
  maxRank: 16
  # Adapters that nodes always hold, as NAME: a folder in the pod, or a name on the hub.
  modules: {}

# Guess tokens ahead, and check them in one step (docs/speculation.md).
speculation:
  # The most guesses a step. Alone, it guesses from the context. 0: none, or 4 with a drafter.
  tokens: 0
  # A drafter: draft_model, eagle3, or mtp for the checkpoint's own head. Empty: as `model` is.
  method: ""
  # For draft_model and eagle3: a hub name, a bucket or a folder in the pod.
  model: ""
  revision: ""
  # fp8, int8 or int4 round the drafter as it loads.
  quantization: ""

# auto (NIXL on a GPU if there are rdma.resources), nixl or tcp.
kvTransport: auto
# When to use a prefill node: auto, always or never.
disaggregate: auto
# Routers move nodes to whichever role is the bottleneck. For a fixed set of GPUs: not with autoscaling.
rebalance: false

rdma:
  # Added to each node's limits, such as `rdma/ib: 1`.
  resources: {}
  # Such as [IPC_LOCK]. Only root gets any (see podSecurityContext), and `restricted` forbids them.
  capabilities: []

router:
  replicas: 2
  resources:
    requests: { cpu: "1", memory: 512Mi }
    limits: { memory: 2Gi }
  # After the preStop delay, how long a deleted router goes on with its open streams.
  shutdownSeconds: 600
  # How long a request may wait for a node with room, before it gets a 429. 0: no limit.
  queueSeconds: 0
  # How long an idle connection stays open. Keep it above your load balancer's. 0: the router's 75.
  idleSeconds: 0
  serviceAccount: { annotations: {} }
  extraArgs: []
  extraEnv: []
  envFrom: []
  extraVolumes: []
  extraVolumeMounts: []
  # Unless it has its own, each gets `securityContext`, and mounts /tmp, /models, the files of
  # `clusterTls` and `extraVolumeMounts`.
  initContainers: []
  podAnnotations: {}
  podLabels: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  # A constraint without a labelSelector gets one that selects this component's pods.
  topologySpreadConstraints:
    - { maxSkew: 1, topologyKey: kubernetes.io/hostname, whenUnsatisfiable: ScheduleAnyway }
  priorityClassName: ""
  runtimeClassName: ""

# Prefill and decode nodes. Any key here can be set again under `prefill` or `decode`: there, a map
# is merged into this one, and anything else replaces it.
nodes:
  # A node's ranks are the product of these three. `batonkv plan` proposes them.
  tensorParallelSize: 1
  pipelineParallelSize: 1
  dataParallelSize: 1
  # Each rank holds whole experts. dataParallelSize needs it.
  expertParallel: false
  # The pods that share a node's ranks. With more than one, the role is a LeaderWorkerSet, whose
  # controller you must install. `replicas` still counts nodes, and `resources` are each pod's.
  machines: 1
  # For that object, as for Kueue's queue or an exclusive topology.
  leaderWorkerSet: { labels: {}, annotations: {} }
  gpuMemoryUtilization: 0.9
  # Host memory that keeps evicted KV. Leave room for it in `resources`.
  hostCacheGiB: 0
  # KV that outlives a pod (docs/disk-cache.md). The size is for each node. The volume is any
  # source, such as `persistentVolumeClaim: { claimName: kv }`, and several nodes may share it.
  diskCache: { sizeGiB: 32, volume: {} }
  shmSize: 8Gi
  resources:
    requests: { cpu: "4", memory: 16Gi }
  # After the preStop delay, how long a deleted node has to hand over or finish its requests.
  shutdownSeconds: 600
  # Old pods go before new ones come, so that a rollout needs no spare GPU.
  rollingUpdate: { maxSurge: 0, maxUnavailable: 1 }
  # For a cloud identity, say. With neither `create` nor `name`, the namespace's default.
  # One that the chart creates is named for the role, unless it has a name.
  serviceAccount: { create: false, name: "", annotations: {} }
  extraArgs: []
  extraEnv: []
  envFrom: []
  extraVolumes: []
  extraVolumeMounts: []
  # Unless it has its own, each gets `securityContext`, and mounts /tmp, /models, the files of
  # `clusterTls` and `extraVolumeMounts`.
  initContainers: []
  podAnnotations: {}
  podLabels: {}
  nodeSelector: {}
  tolerations:
    - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
  affinity: {}
  topologySpreadConstraints: []
  priorityClassName: ""
  runtimeClassName: ""

prefill:
  # With 0, decode nodes compute their own prompts.
  replicas: 1
  # Needs KEDA and monitoring.prometheusUrl. The target is queued prompt tokens for each node.
  autoscaling: { enabled: false, minReplicas: 1, maxReplicas: 4, target: 16384 }

decode:
  replicas: 1
  # The target is the share of KV blocks in use.
  autoscaling: { enabled: false, minReplicas: 1, maxReplicas: 4, target: 0.7 }

# Holds the prefix index, which nodes can publish again, so it needs no disk and no replica.
# With neither this Redis nor an external one, each router keeps the index in its own memory.
redis:
  enabled: true
  # A Secret with the URL of an external Redis, in place of the chart's.
  existingSecret: ""
  key: redis-url
  # The repository `redis` stands for docker.io/library/redis.
  image: { repository: redis, tag: 7.2-alpine, digest: "" }
  maxMemory: 384mb # in Redis's units, not Kubernetes'
  resources:
    requests: { cpu: 100m, memory: 128Mi }
    limits: { memory: 512Mi }
  podAnnotations: {}
  podLabels: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  topologySpreadConstraints: []
  priorityClassName: ""
  runtimeClassName: ""

probes:
  periodSeconds: 5
  timeoutSeconds: 5
  # A pod that has not answered for about this long is restarted.
  livenessSeconds: 60
# Time for proxies and routers to hear that a pod is going, before it stops taking requests.
preStopSeconds: 5
# In an IPv6 cluster, "::".
listenAddress: 0.0.0.0
logFormat: text

# On OpenShift, set the three ids to null, as examples/openshift.yaml does.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: { type: RuntimeDefault }
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: { drop: [ALL] }

disruptionBudget:
  enabled: true
  maxUnavailable: 1

networkPolicy:
  enabled: true
  # Peers, as in a NetworkPolicy's `from`, that may reach the routers, and the nodes' metrics.
  # Empty: any. A router's metrics share its port, so `metricsFrom` may reach the routers too.
  clientsFrom: []
  metricsFrom: []

service:
  type: ClusterIP
  port: 8000
  annotations: {}

# Needs the Gateway API's definitions, and a Gateway that admits routes from this namespace.
httpRoute:
  enabled: false
  # Such as [{ name: public, namespace: gateways }].
  parentRefs: []
  hostnames: []
  # The longest reply. "": the gateway's own, which can be as short as 15 s.
  timeout: 1h
  annotations: {}

ingress:
  enabled: false
  className: ""
  host: ""
  tlsSecret: ""
  # For ingress-nginx: pass each token on at once, and let a request be large and take an hour.
  annotations:
    nginx.ingress.kubernetes.io/proxy-buffering: "off"
    nginx.ingress.kubernetes.io/proxy-read-timeout: "3600"
    nginx.ingress.kubernetes.io/proxy-send-timeout: "3600"
    nginx.ingress.kubernetes.io/proxy-body-size: "0"

monitoring:
  # Where KEDA asks for metrics.
  prometheusUrl: ""
  # Routers send OpenTelemetry traces here, as to grpc://collector.observability.svc:4317.
  tracesEndpoint: ""
  # These two need the Prometheus operator. Give them the labels that your Prometheus selects by.
  podMonitor:
    enabled: false
    labels: {}
    interval: 15s
  alerts:
    enabled: false
    labels: {}
    # How long a condition lasts before it fires.
    for: 10m
    kvUsage: 0.9
    preemptionsPerMinute: 1
    failedFetchShare: 0.05
    # Where your team reads docs/monitoring.md.
    runbookUrl: docs/monitoring.md
  # ConfigMaps that Grafana's sidecar loads.
  dashboards:
    enabled: false
    labels: { grafana_dashboard: "1" }
    annotations: {}

# More objects for the release. A map is taken as it is; a string is a template of one.
extraObjects: []
