{{- if include "batonkv.ownRedis" . }}
{{- $own := .Values.redis }}
{{- $pod := dict "root" . "component" "redis" "own" $own }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "batonkv.metadata" (list . "redis") | nindent 2 }}
spec:
  replicas: 1
  # Two at once would each hold a part of the index.
  strategy: { type: Recreate }
  selector:
    matchLabels: {{- include "batonkv.selectorLabels" (list . "redis") | nindent 6 }}
  template:
    metadata: {{- include "batonkv.podMetadata" $pod | nindent 6 }}
    spec:
      automountServiceAccountToken: false
      {{- include "batonkv.podSpec" $pod | nindent 6 }}
      containers:
        - name: redis
          {{- /* CRI-O refuses a name that has no registry. */}}
          {{- $repository := eq $own.image.repository "redis" | ternary "docker.io/library/redis" $own.image.repository }}
          image: {{ include "batonkv.imageName" (list $repository $own.image) }}
          command: [redis-server]
          args: [
            --bind, {{ .Values.listenAddress | quote }},
            --requirepass, $(REDIS_PASSWORD),
            --save, "",
            --maxmemory, {{ $own.maxMemory | quote }},
            --maxmemory-policy, allkeys-lru,
          ]
          env: {{- include "batonkv.secretEnv" (list "REDIS_PASSWORD" (include "batonkv.name" .) "redis-password") | nindent 12 }}
          ports:
            - { name: redis, containerPort: 6379 }
          readinessProbe:
            tcpSocket: { port: redis }
            periodSeconds: {{ int .Values.probes.periodSeconds }}
          livenessProbe:
            tcpSocket: { port: redis }
          resources: {{- toYaml $own.resources | nindent 12 }}
          securityContext: {{- toYaml .Values.securityContext | nindent 12 }}
---
apiVersion: v1
kind: Service
metadata: {{- include "batonkv.metadata" (list . "redis") | nindent 2 }}
spec:
  selector: {{- include "batonkv.selectorLabels" (list . "redis") | nindent 4 }}
  ports:
    - { name: redis, port: 6379, targetPort: redis }
{{- end }}
