{{/* Short enough for the longest suffix, -attention. */}}
{{- define "afmesh.name" -}}
{{- ternary .Release.Name (printf "%s-afmesh" .Release.Name) (contains "afmesh" .Release.Name) | trunc 53 | trimSuffix "-" -}}
{{- end }}

{{/* Takes a list: the root context, and a role. */}}
{{- define "afmesh.selector" -}}
app.kubernetes.io/name: afmesh
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* Takes the same list. */}}
{{- define "afmesh.metadata" -}}
{{- $root := first . -}}
name: {{ include "afmesh.name" $root }}-{{ last . }}
labels:
  {{- include "afmesh.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ $root.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ $root.Release.Service }}
{{- end }}

{{- define "afmesh.secretName" -}}
{{- .Values.secrets.existingSecret | default (printf "%s-secrets" (include "afmesh.name" .)) -}}
{{- end }}

{{/* A value for `env`. Helm would print a large number with an exponent, and Kubernetes would expand $(NAME). */}}
{{- define "afmesh.text" -}}
{{- ternary . (toJson .) (kindIs "string" .) | replace "$" "$$" | quote -}}
{{- end }}
