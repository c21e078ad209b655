# DeepSeek-R1 as it is published, in FP8, on four machines of eight 80 GB GPUs. Each node takes two
# machines, so the cluster needs the LeaderWorkerSet controller. The shapes are those of
# `batonkv plan deepseek-ai/DeepSeek-R1 --concurrency 256`.
# RDMA needs a high memlock limit: raise your container runtime's, or see qwen-72b-rdma.yaml.
model:
  name: deepseek-ai/DeepSeek-R1
  startupSeconds: 14400 # the first start downloads about 690 GB
modelCache:
  create: true
  size: 800Gi
kvTransport: nixl
rdma:
  resources:
    rdma/ib: 1 # as your device plugin names it
nodes:
  machines: 2
  shmSize: 32Gi
  resources:
    requests: { cpu: "32", memory: 256Gi }
# Only a layer's outputs cross between the two machines.
prefill:
  replicas: 1
  tensorParallelSize: 8
  pipelineParallelSize: 2
# Each pair of GPUs has its own requests, so their latent KV is stored twice and not eight times.
decode:
  replicas: 1
  tensorParallelSize: 2
  dataParallelSize: 8
  expertParallel: true
