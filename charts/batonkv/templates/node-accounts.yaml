{{- $made := dict }}
{{- $models := dict }}
{{- include "batonkv.models" (list $ $models) }}
{{- range $ := $models.contexts }}
{{- range $role := list "prefill" "decode" }}
{{- $account := (include "batonkv.roleValues" (list $ $role) | fromYaml).serviceAccount | default dict }}
{{- $name := include "batonkv.nodeAccount" (list $ $role) }}
{{- if and $account.annotations (not $account.create) }}
{{- fail (printf "the %s nodes' serviceAccount.annotations need serviceAccount.create" $role) }}
{{- end }}
{{- if and $account.create (not (hasKey $made $name)) }}
{{- $_ := set $made $name true }}
{{- $metadata := include "batonkv.metadata" (list $ $role) | fromYaml }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- set $metadata "name" $name | toYaml | nindent 2 }}
  {{- with $account.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
automountServiceAccountToken: false
{{- end }}
{{- end }}
{{- end }}
