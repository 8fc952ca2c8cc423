{{- with .Values.attention.autoscaling }}
{{- if .enabled }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "afmesh.metadata" (list $ "attention") | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ include "afmesh.name" $ }}-attention}
  minReplicas: {{ .minReplicas }}
  maxReplicas: {{ .maxReplicas }}
  metrics:
    - type: External
      external:
        metric:
          name: {{ quote .metric }}
          selector:
            matchLabels:
              {{- .matchLabels | default (dict "app_kubernetes_io_instance" $.Release.Name) | toYaml | nindent 14 }}
        target: {type: AverageValue, averageValue: {{ quote .waitingPerWorker }}}
  behavior:
    scaleDown:
      stabilizationWindowSeconds: {{ .scaleDownAfterSeconds }}
      # An empty queue does not say how many workers are spare.
      policies: [{type: Pods, value: 1, periodSeconds: 120}]
{{- end }}
{{- end }}
