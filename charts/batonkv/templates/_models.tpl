{{/*
Takes the root context and a map, in which it sets `contexts`: one for each model, to stand in for
the root. An entry of `models` gets the values at the top with its own on them, and a `modelId`.
The first is the model that routers are given. They learn the others from their nodes.
*/}}
{{- define "batonkv.models" -}}
{{- $root := first . -}}
{{- $values := $root.Values -}}
{{- $contexts := list -}}
{{- $shared := omit $values "models" -}}
{{- $taken := dict -}}
{{- if or $values.model.name (not $values.models) -}}
{{- $contexts = list $root -}}
{{- $_ := set $taken (include "batonkv.servedName" $values) true -}}
{{- /* The rest of these three describe that one checkpoint. */ -}}
{{- $shared = set (omit $shared "speculation") "model" (pick $values.model "dtype" "startupSeconds" "token") -}}
{{- $_ := set $shared "adapters" (omit ($values.adapters | default dict) "directory" "modules") -}}
{{- end -}}
{{- range $entry := $values.models -}}
{{- $own := mergeOverwrite (deepCopy $shared) (deepCopy (omit $entry "router" "prefill" "decode")) -}}
{{- range $role := list "prefill" "decode" -}}
{{- $_ := set $own $role (mergeOverwrite (get $own $role) (deepCopy ($entry.nodes | default dict)) (deepCopy (get $entry $role | default dict))) -}}
{{- end -}}
{{- $name := include "batonkv.servedName" $own -}}
{{- /* Unnamed, its nodes would join another model of the same checkpoint. */ -}}
{{- $_ := set $own.model "servedNames" ($own.model.servedNames | default (list $name)) -}}
{{- if hasKey $taken $name }}{{ fail (printf "two models have the name %s: set model.servedNames" $name) }}{{ end -}}
{{- $_ := set $taken $name true -}}
{{- $slug := regexReplaceAll "[^a-z0-9]+" (base $name | lower) "-" | trunc 24 | trimAll "-" -}}
{{- $id := list $slug (sha256sum $name | trunc 6) | compact | join "-" -}}
{{- $context := dict "Values" $own "Release" $root.Release "Chart" $root.Chart "modelId" $id "ownRouter" ($entry.router | default dict) -}}
{{- $contexts = append $contexts $context -}}
{{- end -}}
{{- $_ := set (last .) "contexts" $contexts -}}
{{- end }}

{{/* Takes a model's values. */}}
{{- define "batonkv.servedName" -}}
{{- .model.servedNames | default list | first | default .model.name -}}
{{- end }}

{{/* Takes a list of words, and quotes them as a shell would. */}}
{{- define "batonkv.shellWords" -}}
{{- $quoted := list -}}
{{- range . }}{{ $quoted = append $quoted (replace "'" "'\"'\"'" . | squote) }}{{ end -}}
{{- join " " $quoted -}}
{{- end }}

{{/* Takes the context of an entry. What routers do for that model alone, as one quoted line. */}}
{{- define "batonkv.ownRouterFlags" -}}
{{- $flags := list (print "--disaggregate=" .Values.disaggregate) (ternary "--rebalance" "--no-rebalance" (not (not .Values.rebalance))) -}}
{{- if hasKey .ownRouter "queueSeconds" -}}
{{- $flags = append $flags (print "--queue-timeout=" (.ownRouter.queueSeconds | default "1e9")) -}}
{{- end -}}
{{- with (.Values.adapters).directory }}{{ $flags = append $flags (print "--lora-dir=" .) }}{{ end -}}
{{- with (.Values.media).maxImages }}{{ $flags = append $flags (print "--max-images=" (int .)) }}{{ end -}}
{{- with (.Values.media).maxPixels }}{{ $flags = append $flags (print "--max-image-pixels=" (int .)) }}{{ end -}}
{{- include "batonkv.shellWords" (concat $flags (.ownRouter.extraArgs | default list)) -}}
{{- end }}
