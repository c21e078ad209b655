{{/* Short enough for any suffix, and a valid name for a Service whatever the release is called. */}}
{{- define "batonkv.name" -}}
{{- $name := .Release.Name | replace "." "-" -}}
{{- if regexMatch "^[0-9]" $name -}}
{{- $name = printf "batonkv-%s" $name -}}
{{- else if not (contains "batonkv" $name) -}}
{{- $name = printf "%s-batonkv" $name -}}
{{- end -}}
{{- if gt (len $name) 44 -}}
{{- $name = printf "%s-%s" (trunc 37 $name) (sha256sum .Release.Name | trunc 6) -}}
{{- end -}}
{{- $name -}}
{{- end }}

{{/* That, with the model's id for an entry of `models`. */}}
{{- define "batonkv.ownName" -}}
{{- $name := list (include "batonkv.name" .) .modelId | compact | join "-" -}}
{{- if gt (len $name) 44 -}}
{{- $name = printf "%s-%s" (trunc 35 $name) (print .Release.Name "/" .modelId | sha256sum | trunc 8) -}}
{{- end -}}
{{- $name -}}
{{- end }}

{{/*
An entry's pods go by another name. So the selectors of the model at the top, which cannot change,
pass them over, and so does a router of release 0.1, which would take any node for its model's.
*/}}
{{- define "batonkv.releaseLabels" -}}
app.kubernetes.io/name: batonkv{{ if .modelId }}-model{{ end }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- with .modelId }}
batonkv/model: {{ quote . }}
{{- end }}
{{- end }}

{{/* Takes the root context and a component. */}}
{{- define "batonkv.selectorLabels" -}}
{{ include "batonkv.releaseLabels" (first .) }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* Takes the root context and a list of components. */}}
{{- define "batonkv.selector" -}}
{{- $labels := include "batonkv.releaseLabels" (first .) -}}
{{- $several := (first .).Values.models -}}
{{- if $several }}{{ $labels = omit (fromYaml $labels) "app.kubernetes.io/name" | toYaml }}{{ end -}}
matchLabels: {{- nindent 2 $labels }}
matchExpressions:
  {{- if $several }}
  - { key: app.kubernetes.io/name, operator: In, values: [batonkv, batonkv-model] }
  {{- end }}
  - { key: app.kubernetes.io/component, operator: In, values: {{ last . | toJson }} }
{{- end }}

{{/* Takes the root context and a suffix for the name. Ends with the labels, so more can follow. */}}
{{- define "batonkv.metadata" -}}
{{- $root := first . -}}
name: {{ list (include "batonkv.ownName" $root) (last .) | compact | join "-" }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- include "batonkv.releaseLabels" $root | nindent 2 }}
  app.kubernetes.io/version: {{ $root.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ $root.Release.Service }}
{{- end }}

{{/* The labels that the PodMonitor gives this release's series. */}}
{{- define "batonkv.series" -}}
namespace="{{ .Release.Namespace }}",release="{{ .Release.Name }}"
{{- end }}

{{/* Takes a repository, and a map with a tag and a digest. */}}
{{- define "batonkv.imageName" -}}
{{- $image := last . -}}
{{- if $image.digest -}}
{{- printf "%s@%s" (first .) $image.digest | quote -}}
{{- else -}}
{{- printf "%s:%s" (first .) $image.tag | quote -}}
{{- end -}}
{{- end }}

{{/* Takes the root context, and "node" or "router". */}}
{{- define "batonkv.image" -}}
{{- $root := first . -}}
{{- $image := get $root.Values.image (last .) -}}
{{- $target := eq (last .) "router" | ternary "router" (ternary "gpu" "cpu" $root.Values.gpu.enabled) -}}
{{- $tag := $image.tag | default (printf "%s-%s" $root.Chart.AppVersion $target) -}}
image: {{ include "batonkv.imageName" (list $root.Values.image.repository (dict "tag" $tag "digest" $image.digest)) }}
imagePullPolicy: {{ $root.Values.image.pullPolicy }}
{{- end }}

{{/* "true" or nothing. */}}
{{- define "batonkv.ownRedis" -}}
{{- if and .Values.redis.enabled (not .Values.redis.existingSecret) }}true{{ end -}}
{{- end }}

{{/* "true" if clients outside the cluster reach the routers, or else nothing. */}}
{{- define "batonkv.exposed" -}}
{{- if or (.Values.httpRoute).enabled .Values.ingress.enabled (ne .Values.service.type "ClusterIP") }}true{{ end -}}
{{- end }}

{{/* What the routers speak. */}}
{{- define "batonkv.scheme" -}}
http{{ if (.Values.tls).existingSecret }}s{{ end -}}
{{- end }}

{{/* Not /metrics, which needs no key, nor /cluster, which shows the pods' addresses. */}}
{{- define "batonkv.publicPaths" -}}
/v1 /tokenize /detokenize /v2/rerank /rerank /score /classify
{{- end }}

{{/* The keys of the chart's own Secret, between spaces. */}}
{{- define "batonkv.generatedKeys" -}}
{{- $cluster := empty .Values.clusterSecret.existingSecret | ternary .Values.clusterSecret.key "" -}}
{{- $redis := empty (include "batonkv.ownRedis" .) | ternary "" "redis-password" -}}
{{- list $cluster $redis | compact | join " " -}}
{{- end }}

{{/* Takes the root context and a role. Gives `nodes` with that role's values on top, as YAML. */}}
{{- define "batonkv.roleValues" -}}
{{- $values := (first .).Values -}}
{{- mergeOverwrite (deepCopy $values.nodes) (deepCopy (get $values (last .))) | toYaml -}}
{{- end }}

{{/* Takes the root context and a role. Nothing stands for the namespace's default account. */}}
{{- define "batonkv.nodeAccount" -}}
{{- $account := (include "batonkv.roleValues" . | fromYaml).serviceAccount | default dict -}}
{{- if $account.name }}{{ $account.name }}
{{- else if $account.create }}{{ include "batonkv.ownName" (first .) }}-{{ last . }}
{{- end -}}
{{- end }}
