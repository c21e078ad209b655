{{- $route := .Values.httpRoute | default dict }}
{{- if $route.enabled }}
{{- if not $route.parentRefs }}
{{- fail "httpRoute.enabled needs a Gateway in httpRoute.parentRefs" }}
{{- end }}
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  {{- include "batonkv.metadata" (list . "") | nindent 2 }}
  {{- with $route.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  parentRefs: {{ toJson $route.parentRefs }}
  {{- with $route.hostnames }}
  hostnames: {{ toJson . }}
  {{- end }}
  rules:
    - matches:
        {{- range include "batonkv.publicPaths" . | splitList " " }}
        - path: { type: PathPrefix, value: {{ . }} }
        {{- end }}
      backendRefs:
        - { name: {{ include "batonkv.name" . }}, port: {{ int .Values.service.port }} }
      {{- with dig "timeout" "1h" $route }}
      timeouts: { request: {{ . }} }
      {{- end }}
{{- end }}
