{{- range list "control" "worker" }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "berth.metadata" (list $ .) | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "berth.selector" (list $ .) | nindent 6 }}
{{- end }}
