{{- $monitor := .Values.monitoring.podMonitor }}
{{- if $monitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "batonkv.metadata" (list . "") | nindent 2 }}
    {{- with $monitor.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  selector: {{- include "batonkv.selector" (list . (list "router" "prefill" "decode")) | nindent 4 }}
  podMetricsEndpoints:
    - port: http
      interval: {{ $monitor.interval }}
      {{- if (.Values.tls).existingSecret }}
      # Pods are scraped by address, which the routers' certificate does not name.
      tlsConfig: { insecureSkipVerify: true }
      {{- end }}
      # The dashboards, alerts and autoscalers select by these, and by namespace and pod.
      relabelings:
        - action: replace
          sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_instance]
          targetLabel: release
        - action: replace
          sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_component]
          targetLabel: component
        {{- if (.Values.tls).existingSecret }}
        - action: replace
          sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_component]
          regex: router
          targetLabel: __scheme__
          replacement: https
        {{- end }}
{{- end }}
