apiVersion: v1
kind: Service
metadata:
  name: {{ include "berth.name" . }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "berth.selector" (list . "control") | nindent 4 }}
  ports:
    - {name: api, port: {{ .Values.service.port }}, targetPort: api}
---
# Where workers join. It stays inside the cluster, whatever the type of the other.
apiVersion: v1
kind: Service
metadata: {{- include "berth.metadata" (list . "control") | nindent 2 }}
spec:
  selector: {{- include "berth.selector" (list . "control") | nindent 4 }}
  ports:
    - {name: cluster, port: 7400, targetPort: cluster}
