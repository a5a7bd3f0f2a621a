{{/* Short enough that a pod's name is a valid name for a replica or a worker. */}}
{{- define "berth.name" -}}
{{- ternary .Release.Name (printf "%s-berth" .Release.Name) (contains "berth" .Release.Name) | replace "." "-" | trunc 38 | trimSuffix "-" -}}
{{- end }}

{{- define "berth.keys" -}}
{{- .Values.existingSecret | default (printf "%s-keys" (include "berth.name" .)) -}}
{{- end }}

{{/* The rest take a list of the root and the component, "control" or "worker". */}}
{{- define "berth.selector" -}}
app.kubernetes.io/name: berth
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "berth.metadata" -}}
name: {{ include "berth.name" (first .) }}-{{ last . }}
labels: {{- include "berth.selector" . | nindent 2 }}
{{- end }}

{{- define "berth.pod" -}}
{{- $root := first . }}
{{- $values := index $root.Values (last .) -}}
serviceAccountName: {{ include "berth.name" $root }}-{{ last . }}
# Their variables, such as BERTH_PORT, would be taken for settings.
enableServiceLinks: false
imagePullSecrets: {{ toJson $root.Values.image.pullSecrets }}
nodeSelector: {{ toJson (merge (dict "kubernetes.io/os" "linux" "kubernetes.io/arch" "amd64") $values.nodeSelector) }}
tolerations: {{ toJson $values.tolerations }}
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {{- include "berth.selector" . | nindent 8 }}
{{- end }}

{{- define "berth.container" -}}
{{- $root := first . -}}
name: {{ last . }}
image: "{{ $root.Values.image.repository }}:{{ $root.Values.image.tag | default $root.Chart.AppVersion }}"
imagePullPolicy: {{ $root.Values.image.pullPolicy }}
resources: {{ toJson (index $root.Values (last .)).resources }}
terminationMessagePolicy: FallbackToLogsOnError
# A worker's first start may build the base template.
startupProbe:
  httpGet: {path: /live, port: status}
  periodSeconds: 1
  timeoutSeconds: 5
  failureThreshold: 900
readinessProbe:
  httpGet: {path: /health, port: status}
  periodSeconds: 2
  timeoutSeconds: 5
{{- end }}

{{/* Takes the root and a key. */}}
{{- define "berth.keyVariable" -}}
- name: {{ last . }}
  valueFrom:
    secretKeyRef: {name: {{ include "berth.keys" (first .) | quote }}, key: {{ last . }}}
{{- end }}

{{- define "berth.podVariables" -}}
- name: POD_NAME
  valueFrom:
    fieldRef: {fieldPath: metadata.name}
- name: POD_IP
  valueFrom:
    fieldRef: {fieldPath: status.podIP}
{{- end }}
