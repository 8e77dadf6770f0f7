{{- $queues := dict "gateway" "tectum_gateway_requests" "encoder" "tectum_encoder_queued_units" "decode" "vllm:num_requests_waiting" "colocated" "vllm:num_requests_waiting" }}
{{- range $component := include "tectum.components" . | splitList " " }}
{{- $name := printf "%s-%s" (include "tectum.name" $) $component }}
{{- with (get $.Values $component).autoscaling }}
{{- if eq .kind "hpa" }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "tectum.metadata" (list $ (print "-" $component)) | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ $name }}}
  minReplicas: {{ .minReplicas }}
  maxReplicas: {{ .maxReplicas }}
  metrics:
    - type: Pods
      pods:
        metric: {name: {{ get $queues $component | quote }}}
        target: {type: AverageValue, averageValue: {{ quote .target }}}
{{- else if eq .kind "keda" }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "tectum.metadata" (list $ (print "-" $component)) | nindent 2 }}
spec:
  scaleTargetRef: {name: {{ $name }}}
  minReplicaCount: {{ .minReplicas }}
  maxReplicaCount: {{ .maxReplicas }}
  triggers:
    - type: prometheus
      metadata:
        serverAddress: {{ required "autoscaling with KEDA needs keda.prometheusUrl" $.Values.keda.prometheusUrl | quote }}
        query: {{ printf "sum(%s{namespace=%q, pod=~%q})" (get $queues $component) $.Release.Namespace (print $name "-.*") | quote }}
        threshold: {{ quote .target }}
{{- end }}
{{- end }}
{{- end }}
