# A chat model, a smaller one that scales by itself, and an embedder on CPUs, behind one endpoint.
model:
  name: Qwen/Qwen3-8B
  servedNames: [chat]

models:
  - model: { name: Qwen/Qwen3-1.7B, servedNames: [fast], maxLength: 8192 }
    prefill: { replicas: 0 }
    decode: { replicas: 2 }
    router: { queueSeconds: 10 }

  - model: { name: sentence-transformers/all-MiniLM-L6-v2, servedNames: [embed] }
    gpu: { enabled: false }
    prefill: { replicas: 0 }
    nodes:
      tolerations: []
      resources:
        requests: { cpu: "2", memory: 2Gi }
