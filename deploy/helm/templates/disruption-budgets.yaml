{{- range $role := list "router" "attention" "ffn" }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "afmesh.metadata" (list $ $role) | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "afmesh.selector" (list $ $role) | nindent 6 }}
{{- end }}
