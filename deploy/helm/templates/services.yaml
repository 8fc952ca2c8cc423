apiVersion: v1
kind: Service
metadata:
  {{- include "afmesh.metadata" (list . "registry") | nindent 2 }}
spec:
  # A restarted registry gives its members a second to return before it hands out shards. A probe takes longer.
  publishNotReadyAddresses: true
  selector:
    {{- include "afmesh.selector" (list . "registry") | nindent 4 }}
  ports:
    - {name: grpc, port: 7600, targetPort: registry}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "afmesh.metadata" (list . "router") | nindent 2 }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "afmesh.selector" (list . "router") | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.service.port }}, targetPort: http}
    - {name: grpc, port: {{ .Values.service.grpcPort }}, targetPort: grpc}
