{{- $alerts := .Values.monitoring.alerts }}
{{- if $alerts.enabled }}
{{- $series := include "batonkv.series" . }}
{{- /* Data parallelism gives a node a series for each engine. These make one alert of them. */}}
{{- $engines := include "batonkv.rolesWithSeveral" (list . "data") | fromJsonArray }}
{{- $max := empty $engines | ternary "" "max without (engine) (" }}
{{- $sum := empty $engines | ternary "" "sum without (engine) (" }}
{{- $end := empty $engines | ternary "" ")" }}
{{- $outcomes := empty $engines | ternary "outcome" "outcome, engine" }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "batonkv.metadata" (list . "") | nindent 2 }}
    {{- with $alerts.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  groups:
    - name: batonkv
      rules:
        - alert: BatonkvKvPressure
          # Averaged, because use dips whenever a request ends.
          expr: |
            {{ $max }}avg_over_time(vllm:kv_cache_usage_perc{ {{- $series }}}[2m]){{ $end }} > {{ $alerts.kvUsage }}
          for: {{ $alerts.for }}
          labels: { severity: warning }
          annotations:
            summary: {{ "{{ $labels.pod }} uses {{ $value | humanizePercentage }} of its KV blocks." | quote }}
            runbook_url: {{ print $alerts.runbookUrl "#kv-pressure" | quote }}
        - alert: BatonkvRequestsWaiting
          expr: |
            min_over_time(vllm:num_requests_waiting{ {{- $series }},component="router"}[1m]) > 0
          for: {{ $alerts.for }}
          labels: { severity: warning }
          annotations:
            summary: {{ "At least {{ $value }} requests wait in {{ $labels.pod }} for a node with room." | quote }}
            runbook_url: {{ print $alerts.runbookUrl "#waiting-requests" | quote }}
        - alert: BatonkvPreemption
          expr: |
            60 * {{ $sum }}rate(vllm:num_preemptions_total{ {{- $series }}}[5m]){{ $end }} > {{ $alerts.preemptionsPerMinute }}
          for: {{ $alerts.for }}
          labels: { severity: warning }
          annotations:
            summary: {{ "{{ $labels.pod }} preempts {{ $value | humanize }} sequences a minute." | quote }}
            runbook_url: {{ print $alerts.runbookUrl "#preemption" | quote }}
        - alert: BatonkvTransfersFailing
          expr: |
            sum without ({{ $outcomes }}) (rate(batonkv_kv_fetches_total{ {{- $series }},outcome=~"timeout|broken|damaged"}[5m]))
              / sum without ({{ $outcomes }}) (rate(batonkv_kv_fetches_total{ {{- $series }}}[5m]))
              > {{ $alerts.failedFetchShare }}
          for: {{ $alerts.for }}
          labels: { severity: warning }
          annotations:
            summary: {{ "{{ $value | humanizePercentage }} of the KV fetches of {{ $labels.pod }} fail." | quote }}
            runbook_url: {{ print $alerts.runbookUrl "#failing-transfers" | quote }}
        - alert: BatonkvRedisFailing
          # The minimum, because a Redis that is nearly full takes some writes.
          expr: |
            count by (namespace, release) ({{ $max }}min_over_time(batonkv_redis_up{ {{- $series }}}[1m]) == 0{{ $end }})
          for: {{ $alerts.for }}
          labels: { severity: warning }
          annotations:
            summary: {{ "{{ $value }} pods cannot write to Redis." | quote }}
            runbook_url: {{ print $alerts.runbookUrl "#failing-redis" | quote }}
        - alert: BatonkvResponseStoreFailing
          expr: |
            rate(batonkv_response_store_errors_total{ {{- $series }}}[5m]) > 0
          for: {{ $alerts.for }}
          labels: { severity: warning }
          annotations:
            summary: {{ "{{ $labels.pod }} cannot store responses." | quote }}
            runbook_url: {{ print $alerts.runbookUrl "#failing-response-store" | quote }}
        - alert: BatonkvTenantsFileBroken
          expr: |
            batonkv_tenants_file_ok{ {{- $series }}} == 0
          labels: { severity: warning }
          annotations:
            summary: {{ "{{ $labels.pod }} cannot read its tenants, and keeps the last good ones." | quote }}
            runbook_url: {{ print $alerts.runbookUrl "#broken-tenants-file" | quote }}
        - alert: BatonkvFallbackKernels
          expr: |
            {{ $max }}batonkv_kernel_fallback{ {{- $series }}} == 1
              or on (pod) batonkv_node_info{ {{- $series }},kernels="reference"}{{ $end }}
          labels: { severity: warning }
          annotations:
            summary: {{ "{{ $labels.pod }} runs on fallback kernels, which are slow." | quote }}
            runbook_url: {{ print $alerts.runbookUrl "#fallback-kernels" | quote }}
{{- end }}
