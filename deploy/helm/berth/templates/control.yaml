{{- $control := list . "control" }}
{{- $leaveService := 5 -}}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "berth.metadata" $control | nindent 2 }}
spec:
  replicas: {{ .Values.control.replicas }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {{- include "berth.selector" $control | nindent 6 }}
  template:
    metadata:
      labels: {{- include "berth.selector" $control | nindent 8 }}
      annotations: {{ toJson .Values.control.podAnnotations }}
    spec: {{- include "berth.pod" $control | nindent 6 }}
      terminationGracePeriodSeconds: {{ add $leaveService .Values.control.drainSeconds 15 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - {{- include "berth.container" $control | nindent 10 }}
          args:
            - control
            - --name=$(POD_NAME)
            - --host=0.0.0.0
            - --port=8080
            - --public-url={{ .Values.publicUrl }}
            - --cluster-listen=$(POD_IP):7400
            - --status-listen=$(POD_IP):9090
            - --worker-account={{ .Release.Namespace }}:{{ include "berth.name" . }}-worker
            - --drain-seconds={{ .Values.control.drainSeconds }}
            {{- if .Values.tlsSecret }}
            - --tls-cert=/etc/berth/tls/tls.crt
            - --tls-key=/etc/berth/tls/tls.key
            {{- else }}
            - --behind-proxy
            {{- end }}
            {{- range .Values.control.args }}
            - {{ quote . }}
            {{- end }}
          env: {{- include "berth.podVariables" . | nindent 12 }}
            - name: BERTH_DATABASE_URL
              valueFrom:
                secretKeyRef: {name: {{ quote .Values.database.secret }}, key: {{ quote .Values.database.key }}}
            {{- range list "BERTH_MASTER_KEY" "BERTH_OPERATOR_KEY" "BERTH_JOIN_TOKEN" }}
            {{- include "berth.keyVariable" (list $ .) | nindent 12 }}
            {{- end }}
            {{- range .Values.control.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: api, containerPort: 8080}
            - {name: cluster, containerPort: 7400}
            - {name: status, containerPort: 9090}
          livenessProbe:
            httpGet: {path: /live, port: status}
            timeoutSeconds: 10
            failureThreshold: 6
          lifecycle:
            # Nodes go on sending it new connections for a moment.
            preStop:
              sleep: {seconds: {{ $leaveService }}}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
      {{- with .Values.tlsSecret }}
          volumeMounts:
            - {name: tls, mountPath: /etc/berth/tls, readOnly: true}
      volumes:
        - name: tls
          secret: {secretName: {{ quote . }}}
      {{- end }}
