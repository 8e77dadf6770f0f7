{{- $name := include "tectum.name" . }}
{{- $paths := list "/v1" "/tokenize" "/detokenize" "/health" "/version" }}
{{- with .Values.ingress }}
{{- if .enabled }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "tectum.metadata" (list $ "") | nindent 2 }}
  {{- with .annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- if .tlsSecret }}
  tls:
    - {hosts: [{{ quote .host }}], secretName: {{ quote .tlsSecret }}}
  {{- end }}
  rules:
    - host: {{ required "ingress.enabled needs ingress.host" .host | quote }}
      http:
        paths:
          {{- range $paths }}
          - {path: {{ . }}, pathType: Prefix, backend: {service: {name: {{ $name }}, port: {name: http}}}}
          {{- end }}
{{- end }}
{{- end }}
{{- with .Values.routes }}
{{- if .parentRefs }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  {{- include "tectum.metadata" (list $ "") | nindent 2 }}
spec:
  parentRefs: {{- toYaml .parentRefs | nindent 4 }}
  hostnames: {{ toJson .httpHostnames }}
  rules:
    - matches:
        {{- range $paths }}
        - path: {type: PathPrefix, value: {{ . }}}
        {{- end }}
      timeouts: {request: 0s} # A stream lasts as long as its answer.
      backendRefs: [{name: {{ $name }}, port: 8000}]
---
apiVersion: gateway.networking.k8s.io/v1
kind: GRPCRoute
metadata:
  {{- include "tectum.metadata" (list $ "") | nindent 2 }}
spec:
  parentRefs: {{- toYaml .parentRefs | nindent 4 }}
  hostnames: {{ toJson .grpcHostnames }}
  rules:
    - backendRefs: [{name: {{ $name }}, port: 50051}]
{{- end }}
{{- end }}
{{- with .Values.inferencePool }}
{{- if .endpointPicker }}
---
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  {{- include "tectum.metadata" (list $ "") | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "tectum.selector" $ | nindent 6 }}
      app.kubernetes.io/component: {{ include "tectum.front" $ }}
  targetPorts: [{number: 8000}]
  endpointPickerRef:
    name: {{ quote .endpointPicker }}
    port: {number: {{ .endpointPickerPort }}}
{{- end }}
{{- end }}
