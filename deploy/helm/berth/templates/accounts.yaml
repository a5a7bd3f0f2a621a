{{- $name := include "berth.name" . -}}
# Workers may do nothing in Kubernetes. Their token only says who they are.
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "berth.metadata" (list . "worker") | nindent 2 }}
automountServiceAccountToken: false
---
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "berth.metadata" (list . "control") | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ .Release.Namespace }}:{{ $name }}-control
rules:
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ .Release.Namespace }}:{{ $name }}-control
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ .Release.Namespace }}:{{ $name }}-control
subjects:
  - kind: ServiceAccount
    name: {{ $name }}-control
    namespace: {{ .Release.Namespace | quote }}
