# gateway: Envoy with usher beside it.
# picker: usher alone, as the endpoint picker of an InferencePool behind a gateway that you already run.
mode: gateway

global:
  # Replaces the registry of every image.
  imageRegistry: ""

image:
  # Required. No image is published: build one from deploy/Dockerfile and push it.
  repository: ""
  # Defaults to the chart's appVersion.
  tag: ""
  # Such as sha256:…. It beats the tag.
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The model servers. Set `selector` or `name`. Further pools, or all of them, can be listed in `config.pools`.
pool:
  # A label selector, such as app=vllm, and the ports on which those pods serve.
  selector: ""
  ports: [8000]
  # An InferencePool, and its API group.
  name: ""
  group: inference.networking.k8s.io
  # Defaults to the release's namespace.
  namespace: ""
  # A further label selector. Pods that do not match it get no requests.
  labelFilter: ""

# Separate pods for prefill and decode.
disaggregation:
  # llm-d, vllm or sglang. Empty is off.
  protocol: ""
  # auto, always or never.
  remotePrefill: auto
  # For vllm: nixl, mooncake or shared-storage.
  kvConnector: nixl
  bootstrapPort: 8998
  # Label selectors. By default the label llm-d.ai/role gives the roles.
  prefillSelector: ""
  decodeSelector: ""

replicas: 2

# A HorizontalPodAutoscaler for the gateways, in place of `replicas`.
autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 8
  targetCPUUtilizationPercentage: 70
  # These replace that target.
  metrics: []
  behavior: {}

# The paths that are forwarded. Any other gets 404. A * stands for one part of a path, or at its end for any rest, and
# ["*"] forwards all. Model servers have admin routes too, such as /pause, and their API key does not guard them all.
paths:
  - /api/chat
  - /api/embed
  - /api/generate
  - /api/tags
  - /apply-template
  - /chat/completions
  - /chat_tokenize
  - /classify
  - /cohere/v2/chat
  - /completion
  - /completions
  - /detokenize
  - /embedding
  - /embeddings
  - /encode
  - /generate
  - /generate_stream
  - /generative_scoring
  - /health
  - /inference/v1/generate
  - /infill
  - /invocations
  - /models
  - /pooling
  - /rerank
  - /reranking
  - /responses
  - /score
  - /tokenize
  - /v1/audio/speech
  - /v1/audio/transcriptions
  - /v1/audio/translations
  - /v1/chat/completions
  - /v1/chat/completions/batch
  - /v1/chat/completions/derender
  - /v1/chat/completions/render
  - /v1/classify
  - /v1/completions
  - /v1/completions/derender
  - /v1/completions/render
  - /v1/decisions
  - /v1/detokenize
  - /v1/embeddings
  - /v1/images/*/content
  - /v1/images/edits
  - /v1/images/generations
  - /v1/meshes
  - /v1/meshes/*
  - /v1/messages
  - /v1/messages/count_tokens
  - /v1/messages/render
  - /v1/models
  - /v1/models/*
  - /v1/realtime
  - /v1/rerank
  - /v1/reranking
  - /v1/responses
  - /v1/responses/*
  - /v1/score
  - /v1/systemone
  - /v1/tokenize
  - /v1/videos
  - /v1/videos/*
  - /v2/embed
  - /v2/models/*/generate
  - /v2/models/*/generate_stream
  - /v2/models/*/infer
  - /v2/models/*/versions/*/generate
  - /v2/models/*/versions/*/generate_stream
  - /v2/models/*/versions/*/infer
  - /v2/rerank

# Answer 503 while usher cannot pick, instead of letting Envoy balance requests alone.
failClosed: false

# One JSON line for each request, on Envoy's standard output.
accessLog: false

# Envoy HTTP filters that run ahead of usher's, such as for authentication.
httpFilters: []
# The same from a Secret, for filters that hold keys. These run first.
httpFiltersSecret: {name: "", key: http-filters.yaml}
# Filters that run after both. Helm replaces a list, so a file that adds a limit to httpFilters would drop the others.
rateLimitFilters: []
# Further Envoy clusters, such as those that the filters call.
envoyClusters: []

# Each is a duration such as 5m. Empty is no limit.
timeouts:
  request: ""
  firstToken: ""
  streamIdle: ""
# Send a request to a second model server if the first fails it before any output.
retryFailed: false

tracing:
  # An OpenTelemetry collector, such as http://otel-collector.monitoring:4317.
  otlpEndpoint: ""
  samplingPercent: 100

tls:
  # A Secret of type kubernetes.io/tls. The Service then speaks TLS only.
  secretName: ""
  # The authorities of client certificates. A client without one is then refused.
  clientCaSecret: {name: "", key: ca.crt}

drain:
  # How long a stopping pod waits for open streams. It also sets the pod's grace period.
  timeoutSeconds: 600
  # How long a stopping pod goes on accepting connections, while load balancers learn that it is leaving.
  graceSeconds: 5

# usher's configuration file. A change rolls the pods, so that a mistake in it fails the upgrade. A change of its
# `tenants` reaches the running pods instead.
config: {}
# The key of a model's overflow. Give /etc/usher/overflow/api-key as its apiKeyFile in the config.
overflowKeySecret: {name: "", key: api-key}

modelServer:
  # The model servers' API key, if they have one.
  apiKeySecret: {name: "", key: api-key}
  tls:
    # The name on the model servers' certificates. With one, the gateway speaks TLS to them.
    serverName: ""
    # The authority that signed them, if the system does not know it.
    caSecret: {name: "", key: ca.crt}

# The Valkey or Redis server through which replicas share what they know.
state:
  # The chart runs one if there may be several replicas or the config has tenants, and you name none of your own.
  valkey:
    enabled: true
    image:
      repository: docker.io/valkey/valkey
      tag: 9.1.0
      digest: ""
      pullPolicy: IfNotPresent
    # A password of letters and digits. By default one is generated, and kept across upgrades. Name one if the chart is
    # rendered without access to the cluster, as by Argo CD.
    passwordSecret: {name: "", key: password}
    resources:
      requests: {cpu: 50m, memory: 128Mi}
      limits: {memory: 320Mi}
    # Keep it well below the memory limit.
    maxMemory: 200mb
    # A volume, so that tenants' usage outlives the loss of this pod and all the gateways at once.
    persistence: {enabled: false, size: 1Gi, storageClassName: ""}
  # Your own server's redis:// or rediss:// URL, with the password.
  urlSecret: {name: "", key: url}
  # The authority that signed its certificate, if the system does not know it.
  caSecret: {name: "", key: ca.crt}

init:
  # Any other flag of `usher init`.
  extraArgs: []
  extraEnv: []
  extraVolumeMounts: []

usher:
  # How large the bodies of queued requests may be, together. Envoy holds them, so they never get more than a quarter
  # of its memory limit.
  queueMaxBytes: 256Mi
  # No memory limit: reaching one kills the whole container, which takes the pod out of its Service.
  resources:
    requests: {cpu: 100m, memory: 128Mi}
  extraArgs: []
  extraEnv: []
  extraVolumeMounts: []

envoy:
  image:
    repository: docker.io/envoyproxy/envoy
    tag: distroless-v1.40.2
    digest: ""
    pullPolicy: IfNotPresent
  # Envoy gets a worker for each CPU of its limit, or else of its request, rounded up. It sheds load before it reaches
  # its memory limit.
  resources:
    requests: {cpu: 250m, memory: 256Mi}
    limits: {memory: 1Gi}
  logLevel: warn
  extraEnv: []
  extraVolumeMounts: []

# "::" in an IPv6 cluster.
bindAddress: 0.0.0.0

service:
  type: ClusterIP
  # Defaults to 80, to 443 with TLS, and to 9002 for a picker.
  port: 0
  annotations: {}
  labels: {}
  nodePort: 0
  # Further fields of its spec, such as externalTrafficPolicy, loadBalancerSourceRanges or ipFamilyPolicy.
  spec: {}

rbac:
  create: true

serviceAccount:
  # To use an account that exists, set this to false and give its name.
  create: true
  name: ""
  annotations: {}

podDisruptionBudget:
  enabled: true
  maxUnavailable: 1

# Needs the Prometheus Operator.
serviceMonitor:
  enabled: false
  interval: 30s
  labels: {}

# Limits who may connect. Each list holds NetworkPolicy peers, and an empty one allows everybody.
networkPolicy:
  enabled: false
  clients: []
  monitoring: []
  # NetworkPolicy egress rules. With any, the gateway reaches only these, DNS and the chart's Valkey. So list the model
  # servers and the API server.
  egress: []

fullnameOverride: ""
# For every object.
commonLabels: {}
podAnnotations: {}
podLabels: {}
# A platform that assigns users itself, such as OpenShift, needs runAsUser and runAsGroup set to null.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  seccompProfile: {type: RuntimeDefault}
priorityClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
# By default, replicas prefer different nodes.
topologySpreadConstraints: []
extraVolumes: []
extraContainers: []
