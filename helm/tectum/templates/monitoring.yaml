{{- $monitoring := .Values.monitoring }}
{{- if $monitoring.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "tectum.metadata" (list . "") | nindent 2 }}
    {{- with $monitoring.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  selector:
    matchLabels: {{- include "tectum.selector" . | nindent 6 }}
  podMetricsEndpoints:
    {{- range $component := include "tectum.components" . | splitList " " }}
    - port: http
      interval: 15s
      {{- if and $.Values.tls.secret (eq $component (include "tectum.front" $)) }}
      scheme: https
      tlsConfig: {insecureSkipVerify: true} # A pod's address is not in its certificate.
      {{- end }}
      relabelings:
        - action: keep
          sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_component]
          regex: {{ $component }}
    {{- end }}
{{- end }}
{{- if $monitoring.prometheusRule }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "tectum.metadata" (list . "") | nindent 2 }}
    {{- with $monitoring.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  {{- .Files.Get "files/alerts.yaml" | replace "docs/runbook.md" $monitoring.runbookUrl | nindent 2 }}
{{- end }}
{{- if $monitoring.dashboards }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "tectum.metadata" (list . "-dashboards") | nindent 2 }}
    grafana_dashboard: "1"
data:
  {{- range $path, $_ := .Files.Glob "dashboards/*.json" }}
  tectum-{{ base $path }}: {{ $.Files.Get $path | quote }}
  {{- end }}
{{- end }}
