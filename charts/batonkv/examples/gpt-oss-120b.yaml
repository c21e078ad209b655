# gpt-oss-120b as it is published, with its experts in MXFP4. Each node takes two 80 GB GPUs.
# Its 2,880 inputs to an expert split over 1, 2 or 4 ranks, and not over 8.
model:
  name: openai/gpt-oss-120b
  startupSeconds: 3600 # the first start downloads about 65 GB
modelCache:
  create: true
  size: 150Gi
nodes:
  tensorParallelSize: 2
prefill:
  replicas: 1
decode:
  replicas: 1
