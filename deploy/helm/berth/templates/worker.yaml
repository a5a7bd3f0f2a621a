{{- $worker := list . "worker" -}}
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "berth.metadata" $worker | nindent 2 }}
spec:
  replicas: {{ .Values.worker.replicas }}
  serviceName: {{ include "berth.name" . }}-worker
  # They start together. An update still replaces one at a time, so each has the others to drain to.
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "berth.selector" $worker | nindent 6 }}
  template:
    metadata:
      labels: {{- include "berth.selector" $worker | nindent 8 }}
      annotations: {{ toJson .Values.worker.podAnnotations }}
    spec: {{- include "berth.pod" $worker | nindent 6 }}
      terminationGracePeriodSeconds: {{ add .Values.worker.drainSeconds 60 }}
      containers:
        - {{- include "berth.container" $worker | nindent 10 }}
          args:
            - worker
            - $(POD_NAME)
            - --control={{ include "berth.name" . }}-control.{{ .Release.Namespace }}.svc:7400
            - --listen=$(POD_IP):7401
            - --status-listen=$(POD_IP):9090
            - --service-account-token=/run/berth/token
            - --store={{ .Values.store.url }}
            - --drain-seconds={{ .Values.worker.drainSeconds }}
            - --slots={{ .Values.worker.slots }}
            {{- with .Values.worker.runtime }}
            - --runtime={{ . }}
            {{- end }}
            {{- range .Values.worker.args }}
            - {{ quote . }}
            {{- end }}
          env: {{- include "berth.podVariables" . | nindent 12 }}
            {{- include "berth.keyVariable" (list . "BERTH_TRUST_KEY") | nindent 12 }}
            - {name: AWS_REGION, value: {{ quote .Values.store.region }}}
            {{- with .Values.store.endpoint }}
            - {name: AWS_ENDPOINT_URL, value: {{ quote . }}}
            {{- end }}
            {{- range .Values.worker.env }}
            - {{ toJson . }}
            {{- end }}
          envFrom:
            - secretRef: {name: {{ quote .Values.store.secret }}}
          ports:
            - {name: cluster, containerPort: 7401}
            - {name: status, containerPort: 9090}
          # No liveness probe: a restart of this container would end sandboxes that a lapsed lease only freezes.
          # It makes namespaces and cgroups for its sandboxes.
          securityContext: {privileged: true, runAsUser: 0, runAsGroup: 0}
          volumeMounts:
            - {name: data, mountPath: /var/lib/berth}
            - {name: cache, mountPath: /var/cache/berth}
            - {name: token, mountPath: /run/berth, readOnly: true}
      volumes:
        - {name: data, emptyDir: {}}
        - {{ toJson (merge (dict "name" "cache") (.Values.worker.cacheVolume | default (dict "emptyDir" dict))) }}
        - name: token
          projected:
            defaultMode: 0400
            sources:
              - serviceAccountToken: {path: token, audience: berth, expirationSeconds: 600}
