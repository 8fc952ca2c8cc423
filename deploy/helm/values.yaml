# No image is published: build deploy/image/Dockerfile and push it where the cluster can pull it.
image:
  repository: afmesh
  tag: cpu
  pullPolicy: IfNotPresent
  pullSecrets: []

# A Hugging Face name, or a folder under /models.
model: ibm-granite/granite-3.1-1b-a400m-instruct

# A claim that every pod can mount at once, at /models. Without one, each pod downloads for itself.
modelCache:
  existingClaim: ""

secrets:
  # A Secret of your own, in place of the rest: mesh-token, and optionally api-key and hf-token.
  existingSecret: ""
  # Generated at the first install if empty, and kept by upgrades.
  meshToken: ""
  # Several keys go on a line each.
  apiKey: ""
  hfToken: ""

# Variables for every role, such as AFMESH_LOG_FORMAT or OTEL_EXPORTER_OTLP_ENDPOINT. Every flag has one.
env: {}

service:
  type: ClusterIP
  port: 8000
  grpcPort: 8001

# A pod that is not ready by then is restarted. It covers the download.
startupMinutes: 120

# Whether a GPU is free for rollouts. A new worker on a GPU then starts before the old one stops, and no request waits.
spareGpu: false

# Each role also takes env, nodeSelector, tolerations, affinity and podAnnotations.
registry:
  resources:
    requests: {cpu: 100m, memory: 256Mi}

router:
  replicas: 1
  resources:
    requests: {cpu: 500m, memory: 512Mi}

attention:
  replicas: 1
  # Whether each worker takes a GPU, and an RDMA device.
  gpu: false
  rdma: false
  # On a CPU, a worker starts a thread for each core of its limit, or of its node if it has none.
  resources:
    requests: {cpu: "1", memory: 3Gi}
  # Needs an adapter that offers the routers' gauge as an external metric: see docs/deployment.md.
  autoscaling:
    enabled: false
    minReplicas: 1
    maxReplicas: 8
    waitingPerWorker: 4
    metric: "vllm:num_requests_waiting"
    # Labels of this release's series. Default: app_kubernetes_io_instance, the release's name.
    matchLabels: {}
    # A worker that leaves takes its prefix cache along, and a new one has weights to load.
    scaleDownAfterSeconds: 600

# There are ep x tp x pp x replicas FFN workers. An upgrade may change ep and replicas while the mesh serves.
ffn:
  ep: 1
  tp: 1
  pp: 1
  replicas: 1
  gpu: false
  rdma: false
  resources:
    requests: {cpu: "1", memory: 6Gi}

# What the cluster's device plugins call them.
resourceNames:
  gpu: nvidia.com/gpu
  rdma: rdma/hca_shared_devices_a
