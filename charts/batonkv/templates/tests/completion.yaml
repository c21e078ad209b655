apiVersion: v1
kind: Pod
metadata:
  {{- include "batonkv.metadata" (list . "test") | nindent 2 }}
    app.kubernetes.io/component: test
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  restartPolicy: Never
  automountServiceAccountToken: false
  {{- include "batonkv.podSpec" (dict "root" . "component" "test" "own" .Values.router) | nindent 2 }}
  containers:
    - name: completion
      {{- include "batonkv.image" (list . "router") | nindent 6 }}
      command: [python, -c]
      args:
        - |
          import os, httpx
          # A certificate names the address that clients use, which need not be the Service's.
          http = httpx.Client(base_url=os.environ["URL"], timeout=120, trust_env=False, verify=False)
          {{- if and (.Values.tenants).existingSecret (not .Values.apiKey.existingSecret) }}
          # It has no key, and must not spend a tenant's tokens.
          print(http.get("/ready").raise_for_status().text)
          {{- else }}
          reply = http.post(
              "/v1/completions",
              json={"prompt": "The capital of France is", "max_tokens": 8},
              headers={"x-api-key": os.environ.get("BATONKV_API_KEY", "none").strip()},
          )
          print(reply.text)
          if reply.status_code == 400 and reply.json()["error"]["code"] == "wrong_task":
              print(http.get("/ready").raise_for_status().text)  # no model generates
          else:
              assert reply.raise_for_status().json()["usage"]["completion_tokens"]
          {{- end }}
      env:
        - name: URL
          value: {{ include "batonkv.scheme" . }}://{{ include "batonkv.name" . }}.{{ .Release.Namespace }}.svc:{{ int .Values.service.port }}
        {{- with .Values.apiKey.existingSecret }}
        {{- include "batonkv.secretEnv" (list "BATONKV_API_KEY" . $.Values.apiKey.key) | nindent 8 }}
        {{- end }}
      resources:
        requests: { cpu: 100m, memory: 64Mi }
        limits: { memory: 256Mi }
      securityContext: {{- toYaml .Values.securityContext | nindent 8 }}
      terminationMessagePolicy: FallbackToLogsOnError
