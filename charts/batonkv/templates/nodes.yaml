{{- $models := dict }}
{{- include "batonkv.models" (list $ $models) }}
{{- range $ := $models.contexts }}
{{- range $role := list "prefill" "decode" }}
{{- if not (include "batonkv.isGroup" (list $ $role)) }}
{{- $own := include "batonkv.roleValues" (list $ $role) | fromYaml }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "batonkv.metadata" (list $ $role) | nindent 2 }}
spec:
  {{- if not $own.autoscaling.enabled }}
  replicas: {{ int $own.replicas }}
  {{- end }}
  # A new pod may have to wait for the GPU of one that is still draining.
  progressDeadlineSeconds: {{ add $.Values.model.startupSeconds $own.shutdownSeconds 600 }}
  strategy:
    rollingUpdate: {{ toJson $own.rollingUpdate }}
  selector:
    matchLabels: {{- include "batonkv.selectorLabels" (list $ $role) | nindent 6 }}
  template:
    {{- include "batonkv.nodePod" (dict "root" $ "role" $role) }}
{{- end }}
{{- end }}
{{- end }}

{{- /* Takes `root`, `role` and `isWorker`. Indented for a Deployment. */}}
{{- define "batonkv.nodePod" }}
{{- $ := .root }}
{{- $role := .role }}
{{- $own := include "batonkv.roleValues" (list $ $role) | fromYaml }}
{{- $shape := include "batonkv.shape" (list $ $role) | fromYaml }}
{{- $pod := dict "root" $ "component" $role "own" $own }}
{{- if .isWorker }}
{{- /* A leader stands for its node: routers, Prometheus and spreading pass this component over. */}}
{{- $pod = dict "root" $ "component" (print $role "-worker") "own" (omit $own "topologySpreadConstraints") }}
{{- end }}
{{- $devices := $.Values.rdma.resources | default dict | deepCopy }}
{{- if $.Values.gpu.enabled }}
{{- $_ := set $devices $.Values.gpu.resource (int $shape.ranksInPod) }}
{{- end }}
{{- $security := deepCopy $.Values.securityContext }}
{{- with $.Values.rdma.capabilities }}
{{- $security = mergeOverwrite $security (dict "capabilities" (dict "add" .)) }}
{{- end }}
    metadata: {{- include "batonkv.podMetadata" $pod | nindent 6 }}
    spec:
      {{- with include "batonkv.nodeAccount" (list $ $role) }}
      serviceAccountName: {{ quote . }}
      {{- end }}
      automountServiceAccountToken: false
      {{- include "batonkv.podSpec" $pod | nindent 6 }}
      {{- include "batonkv.gracePeriod" $pod | nindent 6 }}
      {{- if $own.initContainers }}
      initContainers: {{- include "batonkv.initContainers" $pod | trim | nindent 8 }}
      {{- end }}
      containers:
        - name: {{ $role }}
          {{- include "batonkv.image" (list $ "node") | nindent 10 }}
          command: [batonkv, {{ $role }}]
          args:
            - --peer-port=8001
            - --kv-port=8002
            {{- /* Pods cannot map each other's GPUs, so without RDMA, NIXL would be a slower TCP. */}}
            {{- $unaided := and $.Values.gpu.enabled (eq $.Values.kvTransport "auto") (not $.Values.rdma.resources) }}
            - --kv-transport={{ ternary "tcp" $.Values.kvTransport $unaided }}
            - --dtype={{ $.Values.model.dtype }}
            {{- with $.Values.model.quantization }}
            - --quantization={{ . }}
            {{- end }}
            {{- if ne ($.Values.model.kvCacheDtype | default "auto") "auto" }}
            - --kv-cache-dtype={{ $.Values.model.kvCacheDtype }}
            {{- end }}
            {{- if $.Values.model.keepWholeWindows }}
            - --keep-whole-windows
            {{- end }}
            {{- if $.Values.gpu.enabled }}
            # Named, so that a pod whose GPU is unusable fails, rather than serving from its CPU.
            - --device=cuda
            - --gpu-memory-utilization={{ $own.gpuMemoryUtilization }}
            {{- else }}
            - --device=cpu
            {{- end }}
            {{- with include "batonkv.shapeArgs" $shape | trim }}
            {{- nindent 12 . }}
            {{- end }}
            {{- if ($.Values.adapters).directory }}
            - --max-loras={{ $.Values.adapters.maxLoaded | default 16 | int }}
            - --max-lora-rank={{ $.Values.adapters.maxRank | default 16 | int }}
            {{- end }}
            {{- range $name, $place := ($.Values.adapters).modules }}
            - {{ include "batonkv.literal" (printf "--lora-modules=%s=%s" $name $place) }}
            {{- end }}
            {{- with include "batonkv.speculationArg" (list $ $role) }}
            {{- nindent 12 . }}
            {{- end }}
            {{- with $own.hostCacheGiB }}
            - --host-cache-gib={{ . }}
            {{- end }}
            {{- if ($own.diskCache).volume }}
            {{- /* Roles may differ in their ranks, and would overwrite each other's blocks. */}}
            - --disk-cache-dir=/var/cache/batonkv/{{ list $.modelId $role | compact | join "-" }}
            - --disk-cache-gib={{ $own.diskCache.sizeGiB | default 32 }}
            {{- /* A new pod starts as soon as the old one is deleted, which still has its folder. */}}
            - --disk-cache-wait={{ add $.Values.preStopSeconds 25 }}
            {{- end }}
            {{- if $.modelId }}
            - {{ include "batonkv.literal" (print "--router-flags=" (include "batonkv.ownRouterFlags" $)) }}
            {{- end }}
            {{- include "batonkv.args" $pod | nindent 12 }}
          env: {{- include "batonkv.env" $pod | nindent 12 }}
          {{- with $own.envFrom }}
          envFrom: {{ toJson . }}
          {{- end }}
          ports:
            - { name: http, containerPort: 8000 }
            - { name: peer, containerPort: 8001 }
            - { name: kv, containerPort: 8002 }
          {{- $probes := include "batonkv.probes" (list $ "http" "/ready") | trim }}
          {{- if .isWorker }}
          {{- /* One that outlived its leader by the preStop delay could join the next leader. */}}
          {{- $probes = omit (fromYaml $probes) "lifecycle" | toYaml }}
          {{- end }}
          {{- nindent 10 $probes }}
          {{- $resources := mergeOverwrite ($own.resources | default dict) (dict "limits" $devices) }}
          {{- if gt (int $shape.machines) 1 }}
          {{- /* A custom resource takes `cpu: "1.5"`, but not `cpu: 1.5`. */}}
          {{- range $amounts := list $resources.requests $resources.limits }}
          {{- range $name, $amount := $amounts }}
          {{- if kindIs "float64" $amount }}{{ $_ := set $amounts $name (toString $amount) }}{{ end }}
          {{- end }}
          {{- end }}
          {{- end }}
          resources: {{- include "batonkv.resources" (list $ $resources $.Values.modelCache.downloadSize) | nindent 12 }}
          securityContext: {{- toYaml $security | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - { name: shm, mountPath: /dev/shm }
            {{- if ($own.diskCache).volume }}
            - { name: batonkv-disk-cache, mountPath: /var/cache/batonkv }
            {{- end }}
            {{- include "batonkv.volumeMounts" $pod | nindent 12 }}
      volumes:
        # A container's own is 64 MB, too little for NCCL and UCX.
        - name: shm
          emptyDir: { medium: Memory, sizeLimit: {{ $own.shmSize | quote }} }
        {{- with ($own.diskCache).volume }}
        - {{ set (deepCopy .) "name" "batonkv-disk-cache" | toJson }}
        {{- end }}
        {{- include "batonkv.volumes" $pod | nindent 8 }}
{{- end }}
