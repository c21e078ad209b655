{{- $models := dict }}
{{- include "batonkv.models" (list $ $models) }}
{{- $guarded := list (list $ "router") }}
{{- range $models.contexts }}{{ $guarded = concat $guarded (list (list . "prefill") (list . "decode")) }}{{ end }}
{{- range $guarded }}
{{- $budget := (first .).Values.disruptionBudget }}
{{- if $budget.enabled }}
{{- $isGroup := and (ne (last .) "router") (include "batonkv.isGroup" .) }}
{{- $most := $budget.maxUnavailable }}
{{- /* Any pod takes its node with it. So a count holds for nodes too, but a share must shrink. */}}
{{- if and $isGroup (kindIs "string" $most) }}
{{- $percent := trimSuffix "%" $most | atoi }}
{{- $most = printf "%d%%" (max (min $percent 1) (div $percent (include "batonkv.shape" . | fromYaml).machines)) }}
{{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "batonkv.metadata" . | nindent 2 }}
spec:
  maxUnavailable: {{ toJson $most }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    {{- if $isGroup }}
    matchLabels: {{- include "batonkv.releaseLabels" (first .) | nindent 6 }}
    matchExpressions:
      - { key: app.kubernetes.io/component, operator: In, values: [{{ last . }}, {{ last . }}-worker] }
    {{- else }}
    matchLabels: {{- include "batonkv.selectorLabels" . | nindent 6 }}
    {{- end }}
{{- end }}
{{- end }}
