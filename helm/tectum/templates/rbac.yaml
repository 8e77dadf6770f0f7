{{- if eq .Values.mode "separate" }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "tectum.metadata" (list . "-gateway") | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "tectum.metadata" (list . "-gateway") | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "tectum.metadata" (list . "-gateway") | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ include "tectum.name" . }}-gateway}
subjects:
  - {kind: ServiceAccount, name: {{ include "tectum.name" . }}-gateway, namespace: {{ quote .Release.Namespace }}}
{{- end }}
