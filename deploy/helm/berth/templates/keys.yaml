{{- if not .Values.existingSecret }}
{{- $kept := dig "data" dict (lookup "v1" "Secret" .Release.Namespace (include "berth.keys" .)) }}
{{- $joinToken := $kept.BERTH_JOIN_TOKEN | default (randAlphaNum 48 | b64enc) }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "berth.keys" . }}
  annotations:
    # The database outlives the release, and is useless without the master key.
    helm.sh/resource-policy: keep
# Applying a fresh rendering, with other keys, fails instead of replacing these.
immutable: true
data:
  BERTH_MASTER_KEY: {{ $kept.BERTH_MASTER_KEY | default (randAlphaNum 48 | b64enc) }}
  BERTH_OPERATOR_KEY: {{ $kept.BERTH_OPERATOR_KEY | default (randBytes 32 | sha256sum | trunc 40 | printf "e2b_%s" | b64enc) }}
  BERTH_JOIN_TOKEN: {{ $joinToken }}
  BERTH_TRUST_KEY: {{ b64dec $joinToken | printf "berth trust %s" | sha256sum | b64enc }}
{{- end }}
