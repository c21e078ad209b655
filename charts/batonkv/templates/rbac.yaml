{{- $name := include "batonkv.name" . }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "batonkv.metadata" (list . "router") | nindent 2 }}
  {{- with (.Values.router.serviceAccount).annotations }}
  annotations: {{ toJson . }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "batonkv.metadata" (list . "router") | nindent 2 }}
rules:
  - { apiGroups: [""], resources: [pods], verbs: [list, watch] }
  {{- if include "batonkv.generatedKeys" . }}
  - { apiGroups: [""], resources: [secrets], resourceNames: [{{ $name }}], verbs: [get, patch] }
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "batonkv.metadata" (list . "router") | nindent 2 }}
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-router }
subjects:
  - { kind: ServiceAccount, name: {{ $name }}-router, namespace: {{ .Release.Namespace | quote }} }
