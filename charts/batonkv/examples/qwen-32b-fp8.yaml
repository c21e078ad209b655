# Qwen3-32B with FP8 weights and KV, on three 80 GB GPUs. The checkpoint says how it is quantised.
# For one that is published only in 16 bits, add `quantization: fp8`.
model:
  name: Qwen/Qwen3-32B-FP8
  kvCacheDtype: fp8
  startupSeconds: 3600 # the first start downloads about 35 GB
modelCache:
  create: true
  size: 80Gi
prefill:
  replicas: 1
decode:
  replicas: 2
