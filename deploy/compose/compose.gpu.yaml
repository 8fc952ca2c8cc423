# GPUs and RDMA: `docker compose -f compose.yaml -f compose.gpu.yaml up`. See docs/deployment.md.

x-worker: &worker
  image: afmesh:gpu
  # Workers take the same-host shortcut, or CUDA IPC, only if they have one host name and see each other's processes.
  uts: host
  pid: host
  ipc: host
  devices: ["${RDMA_DEVICES:-/dev/infiniband}"] # /dev/null on a host that has none
  ulimits:
    memlock: -1 # RDMA locks the memory that it registers
  deploy:
    resources:
      reservations:
        devices:
          - {driver: nvidia, count: all, capabilities: [gpu]} # the registry gives each worker the least-used one

services:
  registry:
    image: afmesh:gpu
    build:
      target: gpu
    environment:
      _AFMESH_HAS_GPUS: "1"

  router:
    image: afmesh:gpu

  ffn:
    <<: *worker
    environment:
      AFMESH_DEVICE: ${AFMESH_FFN_DEVICE:-cuda}

  attention:
    <<: *worker
    environment:
      AFMESH_DEVICE: ${AFMESH_ATTENTION_DEVICE:-cuda}
      AFMESH_MICROBATCHES: ${AFMESH_MICROBATCHES:-} # the default is right here
