# Qwen3.5-27B, which also takes images, on six 80 GB GPUs. Three layers in four are recurrent.
model:
  name: Qwen/Qwen3.5-27B
  startupSeconds: 3600 # the first start downloads about 55 GB
modelCache:
  create: true
  size: 120Gi
nodes:
  tensorParallelSize: 2
prefill:
  replicas: 1
decode:
  replicas: 2
