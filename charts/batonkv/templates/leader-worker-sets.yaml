{{- $models := dict }}
{{- include "batonkv.models" (list $ $models) }}
{{- range $ := $models.contexts }}
{{- range $role := list "prefill" "decode" }}
{{- if include "batonkv.isGroup" (list $ $role) }}
{{- $own := include "batonkv.roleValues" (list $ $role) | fromYaml }}
{{- $metadata := include "batonkv.metadata" (list $ $role) | fromYaml }}
{{- $_ := set $metadata "name" (include "batonkv.groupName" (list $ $role)) }}
{{- /* The controller's webhook would refuse this. An autoscaled role begins with one node. */}}
{{- $fewest := $own.autoscaling.enabled | ternary 1 $own.replicas | int }}
{{- $rolling := $own.rollingUpdate | default dict }}
{{- $unavailable := hasKey $rolling "maxUnavailable" | ternary $rolling.maxUnavailable 1 | toString }}
{{- if hasSuffix "%" $unavailable }}
{{- $unavailable = div (mul (trimSuffix "%" $unavailable | atoi) $fewest) 100 }}
{{- end }}
{{- if and $fewest (not (int $unavailable)) (not ($rolling.maxSurge | toString | trimSuffix "%" | atoi)) }}
{{- fail (printf "the %s nodes of %s could never roll: rollingUpdate.maxSurge is 0, and maxUnavailable rounds down to 0 of %d nodes" $role $.Values.model.name $fewest) }}
{{- end }}
---
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata: {{- merge $metadata (deepCopy ($own.leaderWorkerSet | default dict)) | toYaml | nindent 2 }}
spec:
  {{- if not $own.autoscaling.enabled }}
  replicas: {{ int $own.replicas }}
  {{- end }}
  # A leader is ready only once its workers have joined.
  startupPolicy: LeaderCreated
  rolloutStrategy:
    type: RollingUpdate
    rollingUpdateConfiguration: {{ toJson $rolling }}
  leaderWorkerTemplate:
    size: {{ int $own.machines }}
    # Ranks cannot join a node that has started.
    restartPolicy: RecreateGroupOnPodRestart
    leaderTemplate:
      {{- include "batonkv.nodePod" (dict "root" $ "role" $role) | indent 2 }}
    workerTemplate:
      {{- include "batonkv.nodePod" (dict "root" $ "role" $role "isWorker" true) | indent 2 }}
{{- end }}
{{- end }}
{{- end }}
