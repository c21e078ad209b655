{{/* Takes a model's context and a role. Gives that role's flag for drafts as an item, if it has one. */}}
{{- define "batonkv.speculationArg" -}}
{{- $values := (first .).Values -}}
{{- $given := $values.speculation | default dict -}}
{{- $method := $given.method | default (ternary "" "ngram" (not (not $given.model))) -}}
{{- if eq (has $method (list "ngram" "mtp")) (not (not $given.model)) -}}
{{- fail (printf "speculation.method=%s %s speculation.model" $method (ternary "takes no" "needs" (not (not $given.model)))) -}}
{{- end -}}
{{- if eq $method "ngram" -}}
{{- with $given.tokens -}}
- --speculative-tokens={{ int . }}
{{- end -}}
{{- else if or (eq (last .) "decode") $values.rebalance -}}
{{- /* Its weights and KV would only take memory from a node that stays a prefill node. */ -}}
{{- if gt (int (include "batonkv.shape" . | fromYaml).pipeline) 1 -}}
{{- fail (printf "the %s nodes of %s: pipelineParallelSize takes no drafter, only speculation.tokens" (last .) $values.model.name) -}}
{{- end -}}
{{- $config := dict -}}
{{- range $key, $value := set (omit $given "tokens") "num_speculative_tokens" (int $given.tokens) -}}
{{- if $value }}{{ $_ := set $config $key $value }}{{ end -}}
{{- end -}}
- {{ include "batonkv.literal" (print "--speculative-config=" (toJson $config)) }}
{{- end -}}
{{- end }}
