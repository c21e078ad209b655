{{- $models := dict }}
{{- include "batonkv.models" (list $ $models) }}
{{- $guarded := list (list $ "router") }}
{{- range $models.contexts }}{{ $guarded = concat $guarded (list (list . "prefill") (list . "decode")) }}{{ end }}
{{- range $guarded }}
{{- $budget := (first .).Values.disruptionBudget }}
{{- if $budget.enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "batonkv.metadata" . | nindent 2 }}
spec:
  maxUnavailable: {{ toJson $budget.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "batonkv.selectorLabels" . | nindent 6 }}
{{- end }}
{{- end }}
