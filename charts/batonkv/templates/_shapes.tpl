{{/* A node's ranks and machines. One of several machines is a group of pods: a leader and its workers. */}}

{{/* Takes a model's context and a role. Gives the shape of that role's nodes as YAML, or fails. */}}
{{- define "batonkv.shape" -}}
{{- $role := last . -}}
{{- $model := (first .).Values.model -}}
{{- $own := include "batonkv.roleValues" . | fromYaml -}}
{{- $tensor := int $own.tensorParallelSize -}}
{{- $pipeline := $own.pipelineParallelSize | default 1 | int -}}
{{- $data := $own.dataParallelSize | default 1 | int -}}
{{- $machines := $own.machines | default 1 | int -}}
{{- $ranks := mul $tensor $pipeline $data -}}
{{- $nodes := printf "the %s nodes of %s" $role $model.name -}}
{{- if mod $ranks $machines -}}
{{- fail (printf "%s: %d machines cannot share %d ranks evenly. A node's ranks are tensorParallelSize x pipelineParallelSize x dataParallelSize, over all its machines" $nodes $machines $ranks) -}}
{{- end -}}
{{- if and (gt $data 1) (not $own.expertParallel) -}}
{{- fail (printf "%s: dataParallelSize needs expertParallel. For more copies of the whole model, raise %s.replicas" $nodes $role) -}}
{{- end -}}
{{- if or (gt $pipeline 1) $own.expertParallel -}}
{{- range $key, $value := dict "impl" "transformers" "runner" "pooling" -}}
{{- if eq (get $model $key | default "auto") $value -}}
{{- fail (printf "%s: model.%s=%s takes neither pipelineParallelSize nor expertParallel" $nodes $key $value) -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- dict "tensor" $tensor "pipeline" $pipeline "data" $data "experts" (not (not $own.expertParallel)) "machines" $machines "ranksInPod" (div $ranks $machines) | toYaml -}}
{{- end }}

{{/* Takes a model's context and a role. "true" or nothing. */}}
{{- define "batonkv.isGroup" -}}
{{- if gt (int (include "batonkv.shape" . | fromYaml).machines) 1 }}true{{ end -}}
{{- end }}

{{/* Takes the root context and a key of a shape. Gives the roles in which any model has over 1. */}}
{{- define "batonkv.rolesWithSeveral" -}}
{{- $key := last . -}}
{{- $models := dict -}}
{{- include "batonkv.models" (list (first .) $models) -}}
{{- $roles := list -}}
{{- range $role := list "prefill" "decode" -}}
{{- range $models.contexts -}}
{{- if gt (int (get (include "batonkv.shape" (list . $role) | fromYaml) $key)) 1 }}{{ $roles = append $roles $role }}{{ end -}}
{{- end -}}
{{- end -}}
{{- uniq $roles | toJson -}}
{{- end }}

{{/*
Takes a model's context and a role. Its workers get a label of 63 characters at most, which holds
this name, their group's number and a hash of ten.
*/}}
{{- define "batonkv.groupName" -}}
{{- $name := include "batonkv.ownName" (first .) -}}
{{- if gt (len $name) 40 -}}
{{- $name = printf "%s-%s" (trunc 31 $name) (sha256sum $name | trunc 8) -}}
{{- end -}}
{{- $name }}-{{ last . -}}
{{- end }}

{{/* Takes a shape. Each flag begins a line. */}}
{{- define "batonkv.shapeArgs" -}}
{{- range $kind := list "tensor" "pipeline" "data" }}
{{- if gt (int (get $ $kind)) 1 }}
- --{{ $kind }}-parallel-size={{ int (get $ $kind) }}
{{- end }}
{{- end }}
{{- if .experts }}
- --enable-expert-parallel
{{- end }}
{{- if gt (int .machines) 1 }}
- --nnodes={{ int .machines }}
# The LeaderWorkerSet's webhook gives each pod these two variables.
- --node-rank=$(LWS_WORKER_INDEX)
- --master-addr=$(LWS_LEADER_ADDRESS)
- --master-port=29501
{{- end }}
{{- end }}
