{{- $name := include "batonkv.name" . }}
{{- $own := .Values.router }}
{{- $models := dict }}
{{- include "batonkv.models" (list . $models) }}
{{- $given := first $models.contexts }}
{{- $pod := dict "root" $given "component" "router" "own" $own }}
{{- $place := dict "root" . "component" "router" "own" $own }}
{{- $tenants := .Values.tenants | default dict }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "batonkv.metadata" (list . "router") | nindent 2 }}
spec:
  replicas: {{ int $own.replicas }}
  # A router is ready only once a node is.
  progressDeadlineSeconds: {{ add .Values.model.startupSeconds 600 }}
  strategy:
    rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
  selector:
    matchLabels: {{- include "batonkv.selectorLabels" (list . "router") | nindent 6 }}
  template:
    metadata: {{- include "batonkv.podMetadata" $place | nindent 6 }}
    spec:
      serviceAccountName: {{ $name }}-router
      {{- include "batonkv.podSpec" $place | nindent 6 }}
      {{- include "batonkv.gracePeriod" $pod | nindent 6 }}
      {{- if or (include "batonkv.generatedKeys" .) $own.initContainers }}
      initContainers:
        {{- with include "batonkv.generatedKeys" . }}
        - name: fill-secret
          {{- include "batonkv.image" (list $ "router") | nindent 10 }}
          command: [batonkv, fill-secret]
          args:
            - --kubernetes-namespace={{ $.Release.Namespace }}
            - "--"
            {{- prepend (splitList " " .) $name | toYaml | nindent 12 }}
          env:
            - { name: HOME, value: /tmp }
          resources: {{- toYaml $own.resources | nindent 12 }}
          securityContext: {{- toYaml $.Values.securityContext | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
        {{- end }}
        {{- if $own.initContainers }}
        {{- include "batonkv.initContainers" $pod | trim | nindent 8 }}
        {{- end }}
      {{- end }}
      containers:
        - name: router
          {{- include "batonkv.image" (list . "router") | nindent 10 }}
          command: [batonkv, router]
          args:
            - --kubernetes-namespace={{ .Release.Namespace }}
            - --kubernetes-selector=app.kubernetes.io/name{{ if .Values.models }} in (batonkv,batonkv-model){{ else }}=batonkv{{ end }},app.kubernetes.io/instance={{ .Release.Name }},app.kubernetes.io/component in (prefill,decode)
            - --disaggregate={{ .Values.disaggregate }}
            {{- if .Values.rebalance }}
            - --rebalance
            {{- end }}
            {{- if $tenants.existingSecret }}
            - --tenants=/etc/batonkv/tenants/tenants.yaml
            {{- end }}
            {{- if (.Values.tls).existingSecret }}
            - --ssl-certfile=/etc/batonkv/tls/tls.crt
            - --ssl-keyfile=/etc/batonkv/tls/tls.key
            {{- end }}
            {{- if and (.Values.responseStore).existingSecret (.Values.responseStore).expirySeconds }}
            - --response-expiry={{ int .Values.responseStore.expirySeconds }}
            {{- end }}
            {{- with .Values.monitoring.tracesEndpoint }}
            - {{ include "batonkv.literal" (print "--otlp-traces-endpoint=" .) }}
            {{- end }}
            {{- range (.Values.media).allowedDomains }}
            - {{ print "--allowed-media-domains=" . | quote }}
            {{- end }}
            {{- with (.Values.media).maxImages }}
            - --max-images={{ int . }}
            {{- end }}
            {{- with (.Values.media).maxPixels }}
            - --max-image-pixels={{ int . }}
            {{- end }}
            {{- with $own.queueSeconds }}
            - --queue-timeout={{ . }}
            {{- end }}
            {{- with $own.idleSeconds }}
            - --idle-timeout={{ int . }}
            {{- end }}
            {{- if include "batonkv.exposed" . }}
            - --no-node-headers
            {{- end }}
            {{- if $given.modelId }}
            - {{ include "batonkv.literal" (printf "--model-flags=%s %s" (include "batonkv.shellWords" (list $given.Values.model.name)) (include "batonkv.ownRouterFlags" $given)) }}
            {{- end }}
            {{- $trusts := false }}
            {{- range rest $models.contexts }}{{ $trusts = or $trusts .Values.model.trustRemoteCode }}{{ end }}
            {{- if $trusts }}
            - --trust-node-code
            {{- end }}
            {{- include "batonkv.args" $pod | nindent 12 }}
          env: {{- include "batonkv.env" $pod | nindent 12 }}
          {{- with $own.envFrom }}
          envFrom: {{ toJson . }}
          {{- end }}
          ports:
            - { name: http, containerPort: 8000 }
          {{- include "batonkv.probes" (list . (include "batonkv.scheme" .) "/health") | trim | nindent 10 }}
          {{- $tokenizerSize := empty .Values.modelCache.downloadSize | ternary "" "256Mi" }}
          resources: {{- include "batonkv.resources" (list $given $own.resources $tokenizerSize) | nindent 12 }}
          securityContext: {{- toYaml .Values.securityContext | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            {{- include "batonkv.volumeMounts" $pod | nindent 12 }}
            {{- if $tenants.existingSecret }}
            # A whole folder, because the kubelet never updates a subPath.
            - { name: batonkv-tenants, mountPath: /etc/batonkv/tenants, readOnly: true }
            {{- end }}
            {{- if (.Values.tls).existingSecret }}
            - { name: batonkv-tls, mountPath: /etc/batonkv/tls, readOnly: true }
            {{- end }}
      volumes:
        {{- include "batonkv.volumes" $pod | nindent 8 }}
        {{- with (.Values.tls).existingSecret }}
        - name: batonkv-tls
          secret:
            secretName: {{ quote . }}
            items: [{ key: tls.crt, path: tls.crt }, { key: tls.key, path: tls.key }]
        {{- end }}
        {{- with $tenants.existingSecret }}
        - name: batonkv-tenants
          secret:
            secretName: {{ quote . }}
            items: [{ key: {{ $tenants.key | default "tenants.yaml" | quote }}, path: tenants.yaml }]
        {{- end }}
