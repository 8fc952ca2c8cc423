{{- with .Values.secrets }}
{{- if not .existingSecret }}
{{- $kept := lookup "v1" "Secret" $.Release.Namespace (include "afmesh.secretName" $) | dig "data" "mesh-token" "" }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "afmesh.metadata" (list $ "secrets") | nindent 2 }}
data:
  mesh-token: {{ .meshToken | b64enc | default $kept | default (randAlphaNum 43 | b64enc) | quote }}
  {{- with .apiKey }}
  api-key: {{ b64enc . | quote }}
  {{- end }}
  {{- with .hfToken }}
  hf-token: {{ b64enc . | quote }}
  {{- end }}
{{- else if or .meshToken .apiKey .hfToken }}
{{- fail "secrets.existingSecret replaces meshToken, apiKey and hfToken: put them into that Secret" }}
{{- end }}
{{- end }}
