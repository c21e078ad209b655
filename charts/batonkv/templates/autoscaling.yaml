{{- $several := .Values.models }}
{{- $models := dict }}
{{- include "batonkv.models" (list $ $models) }}
{{- range $ := $models.contexts }}
{{- range $role, $metric := dict "prefill" "batonkv_queued_prompt_tokens" "decode" "vllm:kv_cache_usage_perc" }}
{{- $scaling := (get $.Values $role).autoscaling }}
{{- if $scaling.enabled }}
{{- if $.Values.rebalance }}
{{- fail (printf "rebalance and %s.autoscaling would both size the roles: choose one" $role) }}
{{- end }}
{{- if gt (int $scaling.minReplicas) (int $scaling.maxReplicas) }}
{{- fail (printf "%s.autoscaling.minReplicas is above maxReplicas" $role) }}
{{- end }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {{- include "batonkv.metadata" (list $ $role) | nindent 2 }}
spec:
  {{- if include "batonkv.isGroup" (list $ $role) }}
  scaleTargetRef:
    apiVersion: leaderworkerset.x-k8s.io/v1
    kind: LeaderWorkerSet
    name: {{ include "batonkv.groupName" (list $ $role) }}
  {{- else }}
  scaleTargetRef: { name: {{ include "batonkv.ownName" $ }}-{{ $role }} }
  {{- end }}
  minReplicaCount: {{ int $scaling.minReplicas }}
  maxReplicaCount: {{ int $scaling.maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        # A pod takes minutes to load, and takes its cache with it when it goes.
        scaleDown:
          stabilizationWindowSeconds: 600
          policies: [{ type: Pods, value: 1, periodSeconds: 300 }]
  triggers:
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: {{ required "autoscaling needs monitoring.prometheusUrl" $.Values.monitoring.prometheusUrl | quote }}
        {{- $series := printf "%s,component=%q" (include "batonkv.series" $) $role }}
        {{- if $several }}
        {{- $series = printf "%s,model_name=%q" $series (include "batonkv.servedName" $.Values) }}
        {{- end }}
        {{- $query := printf "sum(%s{%s})" $metric $series }}
        {{- /* Data parallelism gives a node several pools, and a series for each. */}}
        {{- if and (eq $role "decode") (gt (int (include "batonkv.shape" (list $ $role) | fromYaml).data) 1) }}
        {{- $query = printf "sum(avg without (engine) (%s{%s}))" $metric $series }}
        {{- end }}
        query: {{ if $several }}{{ quote $query }}{{ else }}{{ $query }}{{ end }}
        threshold: {{ quote $scaling.target }}
        # Or KEDA takes missing series for an idle fleet, and shrinks it.
        ignoreNullValues: "false"
{{- end }}
{{- end }}
{{- end }}
