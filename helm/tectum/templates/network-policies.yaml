{{- if .Values.networkPolicy.enabled }}
{{- range $component := include "tectum.components" . | splitList " " | rest }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "tectum.metadata" (list $ (print "-" $component)) | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "tectum.selector" $ | nindent 6 }}
      app.kubernetes.io/component: {{ $component }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: grpc}]
      from:
        {{- range eq $component "encoder" | ternary (list "gateway" "decode") (list "gateway") }}
        - podSelector:
            matchLabels:
              {{- include "tectum.selector" $ | nindent 14 }}
              app.kubernetes.io/component: {{ . }}
        {{- end }}
    - ports: [{port: http}]
      {{- with $.Values.networkPolicy.metricsFrom }}
      from: {{- toYaml . | nindent 8 }}
      {{- end }}
{{- end }}
{{- end }}
