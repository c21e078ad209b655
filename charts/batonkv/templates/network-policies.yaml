{{- /* Ports are numbers, because OVN-Kubernetes does not resolve their names. */}}
{{- $policy := .Values.networkPolicy }}
{{- if $policy.enabled }}
{{- if and $policy.clientsFrom .Values.monitoring.podMonitor.enabled (not $policy.metricsFrom) }}
{{- fail "networkPolicy.clientsFrom shuts Prometheus out of the routers: name it in networkPolicy.metricsFrom" }}
{{- end }}
{{- $components := list "prefill" "decode" }}
{{- range include "batonkv.rolesWithSeveral" (list . "machines") | fromJsonArray }}
{{- $components = append $components (print . "-worker") }}
{{- end }}
{{- $nodes := list . $components }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "batonkv.metadata" (list . "nodes") | nindent 2 }}
spec:
  podSelector: {{- include "batonkv.selector" $nodes | nindent 4 }}
  policyTypes: [Ingress]
  ingress:
    # Any port, because NIXL chooses its own.
    - from:
        - podSelector: {{- include "batonkv.selector" $nodes | nindent 12 }}
    - from:
        - podSelector: {{- include "batonkv.selector" (list . (list "router")) | nindent 12 }}
      ports: [{ port: 8000 }, { port: 8001 }]
    - ports: [{ port: 8000 }]
      {{- with $policy.metricsFrom }}
      from: {{ toJson . }}
      {{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "batonkv.metadata" (list . "router") | nindent 2 }}
spec:
  podSelector: {{- include "batonkv.selector" (list . (list "router")) | nindent 4 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{ port: 8000 }]
      {{- with $policy.clientsFrom }}
      {{- $test := dict "podSelector" (include "batonkv.selector" (list $ (list "test")) | fromYaml) }}
      from: {{ concat . ($policy.metricsFrom | default list) (list $test) | toJson }}
      {{- end }}
{{- if include "batonkv.ownRedis" . }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "batonkv.metadata" (list . "redis") | nindent 2 }}
spec:
  podSelector: {{- include "batonkv.selector" (list . (list "redis")) | nindent 4 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: {{- include "batonkv.selector" (list . (list "router" "prefill" "decode")) | nindent 12 }}
      ports: [{ port: 6379 }]
{{- end }}
{{- end }}
