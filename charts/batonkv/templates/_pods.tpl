{{/* What pods share. Those that take a map take `root`, `component`, and its values as `own`. */}}

{{- define "batonkv.podMetadata" -}}
labels: {{- merge (include "batonkv.selectorLabels" (list .root .component) | fromYaml) (.own.podLabels | default dict) | toYaml | nindent 2 }}
{{- with .own.podAnnotations }}
annotations: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{- define "batonkv.podSpec" -}}
enableServiceLinks: false
securityContext: {{- toYaml .root.Values.podSecurityContext | nindent 2 }}
{{- with .root.Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- range $key := list "nodeSelector" "tolerations" "affinity" "priorityClassName" "runtimeClassName" }}
{{- with get $.own $key }}
{{ dict $key . | toYaml }}
{{- end }}
{{- end }}
{{- with .own.topologySpreadConstraints }}
topologySpreadConstraints:
  {{- $labels := include "batonkv.selectorLabels" (list $.root $.component) | fromYaml }}
  {{- range . }}
  - {{ set (deepCopy .) "labelSelector" (.labelSelector | default (dict "matchLabels" $labels)) | toJson }}
  {{- end }}
{{- end }}
{{- end }}

{{/* An argument that the kubelet passes on as it is, with no $(VARIABLE) expanded. */}}
{{- define "batonkv.literal" -}}
{{- replace "$" "$$" . | toJson -}}
{{- end }}

{{/* The last arguments of a router or a node. Of two equal flags the later wins, so extraArgs do. */}}
{{- define "batonkv.args" -}}
{{- $values := .root.Values -}}
- {{ printf "--host=%s" $values.listenAddress | quote }}
- --port=8000
- --log-format={{ $values.logFormat }}
- --shutdown-timeout={{ int .own.shutdownSeconds }}
{{- if ($values.clusterTls).existingSecret }}
- --cluster-tls-dir=/etc/batonkv/cluster-tls/
{{- end }}
{{- with $values.model.revision }}
- {{ include "batonkv.literal" (print "--revision=" .) }}
{{- end }}
{{- with $values.model.tokenizer }}
- {{ include "batonkv.literal" (print "--tokenizer=" .) }}
{{- end }}
{{- with $values.model.tokenizerRevision }}
- {{ include "batonkv.literal" (print "--tokenizer-revision=" .) }}
{{- end }}
{{- if ne ($values.model.impl | default "auto") "auto" }}
- --model-impl={{ $values.model.impl }}
{{- end }}
{{- if $values.model.trustRemoteCode }}
- --trust-remote-code
{{- end }}
{{- if $values.model.textOnly }}
- --language-model-only
{{- end }}
{{- range $flag := list "runner" "convert" }}
{{- if ne (get $values.model $flag | default "auto") "auto" }}
- --{{ $flag }}={{ get $values.model $flag }}
{{- end }}
{{- end }}
{{- with $values.model.poolerConfig }}
- {{ include "batonkv.literal" (print "--pooler-config=" (toJson .)) }}
{{- end }}
{{- with $values.model.overrides }}
- {{ include "batonkv.literal" (print "--hf-overrides=" (toJson .)) }}
{{- end }}
{{- range $values.model.servedNames }}
- {{ include "batonkv.literal" (print "--served-model-name=" .) }}
{{- end }}
{{- with ($values.adapters).directory }}
- {{ include "batonkv.literal" (print "--lora-dir=" .) }}
{{- end }}
{{- with $values.model.maxLength }}
- --max-model-len={{ int . }}
{{- end }}
{{- range .own.extraArgs }}
- {{ toJson . }}
{{- end }}
- "--"
- {{ include "batonkv.literal" (required "set model.name, as in --set model.name=HuggingFaceTB/SmolLM2-135M-Instruct" $values.model.name) }}
{{- end }}

{{/* Takes a variable's name, a Secret's name and a key. */}}
{{- define "batonkv.secretEnv" -}}
- name: {{ index . 0 }}
  valueFrom:
    secretKeyRef: { name: {{ index . 1 | quote }}, key: {{ index . 2 | quote }} }
{{- end }}

{{- define "batonkv.defaultEnv" -}}
{{- $name := include "batonkv.name" . -}}
# The root is read-only and the user has no passwd entry, so libraries are told where caches go.
- { name: HOME, value: /tmp }
- { name: USER, value: batonkv }
- { name: HF_HUB_CACHE, value: /models }
{{ include "batonkv.secretEnv" (list "BATONKV_CLUSTER_SECRET" (.Values.clusterSecret.existingSecret | default $name) .Values.clusterSecret.key) }}
{{- with .Values.model.token.existingSecret }}
{{ include "batonkv.secretEnv" (list "HF_TOKEN" . $.Values.model.token.key) }}
{{- end }}
{{- if .Values.redis.existingSecret }}
{{ include "batonkv.secretEnv" (list "BATONKV_REDIS_URL" .Values.redis.existingSecret .Values.redis.key) }}
{{- else if .Values.redis.enabled }}
{{ include "batonkv.secretEnv" (list "REDIS_PASSWORD" $name "redis-password") }}
- name: BATONKV_REDIS_URL
  value: redis://:$(REDIS_PASSWORD)@{{ $name }}-redis.{{ .Release.Namespace }}.svc:6379
{{- end }}
{{- end }}

{{/* The API server refuses a name that is there twice, so one in extraEnv replaces ours. */}}
{{- define "batonkv.env" -}}
{{- $env := include "batonkv.defaultEnv" .root | fromYamlArray -}}
{{- $key := .root.Values.apiKey -}}
{{- if and (eq .component "router") $key.existingSecret -}}
{{- $env = concat $env (include "batonkv.secretEnv" (list "BATONKV_API_KEY" $key.existingSecret $key.key) | fromYamlArray) -}}
{{- end -}}
{{- $store := .root.Values.responseStore | default dict -}}
{{- if and (eq .component "router") $store.existingSecret -}}
{{- $env = concat $env (include "batonkv.secretEnv" (list "BATONKV_RESPONSE_STORE" $store.existingSecret ($store.key | default "redis-url")) | fromYamlArray) -}}
{{- end -}}
{{- $replaced := dict -}}
{{- range .own.extraEnv }}{{ $_ := set $replaced .name true }}{{ end -}}
{{- $kept := list -}}
{{- range $env }}{{ if not (hasKey $replaced .name) }}{{ $kept = append $kept . }}{{ end }}{{ end -}}
{{- concat $kept (.own.extraEnv | default list) | toYaml -}}
{{- end }}

{{/* The operator's. Each gets what it needs to pass Pod Security and to reach the pod's files. */}}
{{- define "batonkv.initContainers" -}}
{{- $mounts := include "batonkv.volumeMounts" . | fromYamlArray -}}
{{- range $given := .own.initContainers }}
{{- $container := dict "securityContext" $.root.Values.securityContext "volumeMounts" $mounts }}
{{- range $key, $value := $given }}{{ $_ := set $container $key $value }}{{ end }}
- {{ toJson $container }}
{{- end }}
{{- end }}

{{/* Takes the root context, a scheme, and the path that answers once the process has started. */}}
{{- define "batonkv.probes" -}}
{{- $values := (first .).Values -}}
{{- $https := eq (index . 1) "https" -}}
{{- $period := int $values.probes.periodSeconds -}}
{{- $probes := list
  (list "startupProbe" (last .) $values.model.startupSeconds)
  (list "readinessProbe" "/ready" (mul 3 $period))
  (list "livenessProbe" "/health" $values.probes.livenessSeconds) -}}
{{- range $probes }}
{{ index . 0 }}:
  httpGet: { path: {{ index . 1 }}, port: http{{ if $https }}, scheme: HTTPS{{ end }} }
  periodSeconds: {{ $period }}
  timeoutSeconds: {{ int $values.probes.timeoutSeconds }}
  failureThreshold: {{ divf (index . 2) $period | ceil | int }}
{{- end }}
{{- with $values.preStopSeconds }}
lifecycle:
  preStop:
    sleep: { seconds: {{ int . }} }
{{- end }}
{{- end }}

{{- define "batonkv.gracePeriod" -}}
terminationGracePeriodSeconds: {{ add .root.Values.preStopSeconds .own.shutdownSeconds 5 }}
{{- end }}

{{/* "true" or nothing. */}}
{{- define "batonkv.downloadsToPod" -}}
{{- if not (or .Values.modelCache.create .Values.modelCache.existingClaim (hasPrefix "/" .Values.model.name)) }}true{{ end -}}
{{- end }}

{{/*
Takes the root context, a container's resources, and the size of what it downloads. When a disk
fills, the kubelet first evicts the pods that use more of it than they have requested.
*/}}
{{- define "batonkv.resources" -}}
{{- $resources := index . 1 | default dict | deepCopy -}}
{{- $stated := or (get ($resources.requests | default dict) "ephemeral-storage") (get ($resources.limits | default dict) "ephemeral-storage") -}}
{{- if and (include "batonkv.downloadsToPod" (first .)) (last .) (not $stated) -}}
{{- $resources = mergeOverwrite $resources (dict "requests" (dict "ephemeral-storage" (last .))) -}}
{{- end -}}
{{- toYaml $resources -}}
{{- end }}

{{- define "batonkv.volumeMounts" -}}
- { name: tmp, mountPath: /tmp }
- { name: models, mountPath: /models, readOnly: {{ .root.Values.modelCache.readOnly }} }
{{- if (.root.Values.clusterTls).existingSecret }}
- { name: batonkv-cluster-tls, mountPath: /etc/batonkv/cluster-tls, readOnly: true }
{{- end }}
{{- if (.root.Values.adapters).volume }}
- { name: batonkv-adapters, mountPath: /adapters, readOnly: true }
{{- end }}
{{- with .own.extraVolumeMounts }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{- define "batonkv.volumes" -}}
{{- $cache := .root.Values.modelCache -}}
- { name: tmp, emptyDir: {} }
- name: models
  {{- if or $cache.existingClaim $cache.create }}
  persistentVolumeClaim:
    claimName: {{ $cache.existingClaim | default (printf "%s-models" (include "batonkv.name" .root)) | quote }}
    readOnly: {{ $cache.readOnly }}
  {{- else }}
  emptyDir: {}
  {{- end }}
{{- with (.root.Values.clusterTls).existingSecret }}
- name: batonkv-cluster-tls
  secret:
    secretName: {{ quote . }}
    items: [{ key: tls.crt, path: tls.crt }, { key: tls.key, path: tls.key }, { key: ca.crt, path: ca.crt }]
{{- end }}
{{- with (.root.Values.adapters).volume }}
- {{ set (deepCopy .) "name" "batonkv-adapters" | toJson }}
{{- end }}
{{- with .own.extraVolumes }}
{{ toYaml . }}
{{- end }}
{{- end }}
