{{- define "tectum.name" -}}
{{ (contains "tectum" .Release.Name) | ternary .Release.Name (printf "%s-tectum" .Release.Name) | trunc 52 | trimSuffix "-" }}
{{- end }}

{{- define "tectum.selector" -}}
app.kubernetes.io/name: tectum
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "tectum.labels" -}}
{{ include "tectum.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ .Chart.Name }}-{{ .Chart.Version }}
{{- end }}

{{/* Takes the root context and a suffix for the name. */}}
{{- define "tectum.metadata" -}}
{{- $root := first . -}}
name: {{ include "tectum.name" $root }}{{ last . }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- include "tectum.labels" $root | nindent 2 }}
{{- end }}

{{/* The Deployments, as words. The first is the one that clients call. */}}
{{- define "tectum.components" -}}
{{- if eq .Values.mode "colocated" }}colocated{{ else }}gateway decode{{ if not .Values.model.textOnly }} encoder{{ end }}{{ end }}
{{- end }}

{{- define "tectum.front" -}}
{{ include "tectum.components" . | splitList " " | first }}
{{- end }}

{{- define "tectum.podBasics" -}}
# Links would add variables such as TECTUM_PORT, which the services read as flags.
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- with .Values.imagePullSecrets }}
imagePullSecrets: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{- define "tectum.containerBasics" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{- define "tectum.apiKeys" -}}
{{- with .Values.secrets.apiKeys }}
- name: TECTUM_API_KEY
  valueFrom:
    secretKeyRef: {name: {{ quote . }}, key: keys}
{{- end }}
{{- end }}

{{/* Takes the root context and a component. */}}
{{- define "tectum.args" -}}
{{- $root := first . }}{{ $component := last . }}{{ $values := $root.Values }}
{{- $isFront := eq $component (include "tectum.front" $root) }}
{{- $args := list (eq $component "colocated" | ternary "serve" $component) $values.model.name "--host=0.0.0.0" }}
{{- $flags := dict "log-format" $values.logFormat "otlp-traces-endpoint" $values.otlpTracesEndpoint "revision" $values.model.revision }}
{{- $_ := set $flags "drain-seconds" (toString $values.drain.seconds) }}
{{- $_ = set $flags "drain-delay" (toString $values.drain.delay) }}
{{- if ne $component "encoder" }}{{ $_ = set $flags "served-model-name" $values.model.servedName }}{{ end }}
{{- if ne $component "gateway" }}{{ $_ = set $flags "dtype" $values.model.dtype }}{{ end }}
{{- if not $isFront }}{{ $_ = set $flags "await-gateway" "true" }}{{ end }}
{{- if $values.secrets.internalTls }}{{ $_ = set $flags "internal-tls-dir" "/etc/tectum/internal-tls" }}{{ end }}
{{- if and $isFront $values.tls.secret }}
{{- $_ = set $flags "ssl-certfile" "/etc/tectum/tls/tls.crt" }}
{{- $_ = set $flags "ssl-keyfile" "/etc/tectum/tls/tls.key" }}
{{- end }}
{{- if eq $component "gateway" }}
{{- $_ = set $flags "discovery" "kubernetes" }}
{{- $_ = set $flags "discovery-namespace" $root.Release.Namespace }}
{{- $_ = set $flags "discovery-selector" (printf "app.kubernetes.io/name=tectum,app.kubernetes.io/instance=%s" $root.Release.Name) }}
{{- end }}
{{- range $flag, $value := $flags }}{{ if $value }}{{ $args = append $args (printf "--%s=%s" $flag $value) }}{{ end }}{{ end }}
{{- toYaml (concat $args (get $values $component).extraArgs) }}
{{- end }}
