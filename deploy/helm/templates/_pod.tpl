{{/* A role's pod. Takes a list: the root context, and the role. */}}
{{- define "afmesh.pod" -}}
{{- $root := first . }}
{{- $role := last . }}
{{- $values := $root.Values }}
{{- $own := get $values $role }}
{{- $resources := deepCopy ($own.resources | default dict) }}
{{- range $device, $name := $values.resourceNames }}
  {{- if get $own $device }}
    {{- $resources = merge $resources (dict "limits" (dict $name 1)) }}
  {{- end }}
{{- end }}
{{- /* Pods restart when a secret that they read changes. */}}
{{- $secrets := ternary $values.secrets (omit $values.secrets "apiKey") (eq $role "router") }}
{{- $annotations := dict "checksum/secrets" (toJson $secrets | sha256sum) }}
{{- if eq $role "router" }}
  {{- $annotations = merge $annotations (dict "prometheus.io/scrape" "true" "prometheus.io/port" "8000") }}
{{- end -}}
metadata:
  labels:
    {{- include "afmesh.selector" . | nindent 4 }}
  annotations:
    {{- merge (dict) ($own.podAnnotations | default dict) $annotations | toYaml | nindent 4 }}
spec:
  # A Service's variables would be read as settings: one named afmesh-grpc sets AFMESH_GRPC_PORT.
  enableServiceLinks: false
  automountServiceAccountToken: false
  # Draining takes up to 30 s. An FFN worker goes on for up to 600 s while its successor loads.
  terminationGracePeriodSeconds: {{ ternary 615 45 (eq $role "ffn") }}
  securityContext:
    runAsNonRoot: true
    runAsUser: 1000
    runAsGroup: 1000
    fsGroup: 1000
    fsGroupChangePolicy: OnRootMismatch
    seccompProfile: {type: RuntimeDefault}
  {{- with $values.image.pullSecrets }}
  imagePullSecrets:
    {{- range . }}
    - name: {{ quote . }}
    {{- end }}
  {{- end }}
  {{- with pick $own "nodeSelector" "tolerations" "affinity" }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
  containers:
    - name: {{ $role }}
      image: {{ printf "%s:%s" $values.image.repository $values.image.tag | quote }}
      imagePullPolicy: {{ $values.image.pullPolicy }}
      args: [{{ $role }}]
      env:
        {{- include "afmesh.env" . | nindent 8 }}
      ports:
        - {name: health, containerPort: 7601}
        {{- if eq $role "registry" }}
        - {name: registry, containerPort: 7600}
        {{- else if eq $role "router" }}
        - {name: http, containerPort: 8000}
        - {name: grpc, containerPort: 8001}
        {{- end }}
      # The health port speaks of this process alone, so the loss of one member restarts no other.
      startupProbe:
        httpGet: {path: /health, port: health}
        periodSeconds: 5
        timeoutSeconds: 5
        failureThreshold: {{ mul $values.startupMinutes 12 }}
      livenessProbe:
        httpGet: {path: /health, port: health}
        periodSeconds: 10
        timeoutSeconds: 10
        failureThreshold: 6
      readinessProbe:
        {{- /* A router is ready when a request would succeed. */}}
        httpGet: {path: /health, port: {{ ternary "http" "health" (eq $role "router") }}}
        periodSeconds: 5
        timeoutSeconds: 5
      {{- if eq $role "router" }}
      lifecycle:
        preStop: # a draining router refuses requests, so the Service must let go of it first
          exec: {command: [sleep, "5"]}
      {{- end }}
      resources:
        {{- toYaml $resources | nindent 8 }}
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
      volumeMounts:
        - {name: models, mountPath: /models}
        - {name: tmp, mountPath: /tmp}
  volumes:
    - name: models
      {{- with $values.modelCache.existingClaim }}
      persistentVolumeClaim: {claimName: {{ quote . }}}
      {{- else }}
      emptyDir: {}
      {{- end }}
    - {name: tmp, emptyDir: {}}
{{- end }}

{{/* A role's variables. Takes the same list. */}}
{{- define "afmesh.env" -}}
{{- $root := first . }}
{{- $role := last . }}
{{- $values := $root.Values }}
{{- $own := get $values $role }}
{{- $settings := dict "AFMESH_REGISTRY" (printf "%s-registry:7600" (include "afmesh.name" $root)) }}
{{- $secrets := dict "AFMESH_MESH_TOKEN" "mesh-token" "HF_TOKEN" "hf-token" }}
{{- if eq $role "registry" }}
  {{- $ffn := $values.ffn }}
  {{- $settings = dict "AFMESH_MODEL" $values.model "AFMESH_FFN_EP" $ffn.ep "AFMESH_FFN_TP" $ffn.tp "AFMESH_FFN_PP" $ffn.pp "AFMESH_FFN_REPLICAS" $ffn.replicas }}
  {{- if or $values.attention.gpu $ffn.gpu }}{{ $_ := set $settings "_AFMESH_HAS_GPUS" "1" }}{{ end }}
{{- else if eq $role "router" }}
  {{- $_ := set $secrets "AFMESH_API_KEY" "api-key" }}
{{- else }}
  {{- $_ := set $settings "AFMESH_DEVICE" (ternary "cuda" "cpu" $own.gpu) }}
{{- end -}}
- name: POD_IP
  valueFrom: {fieldRef: {fieldPath: status.podIP}}
- {name: AFMESH_HEALTH_ADDRESS, value: "$(POD_IP):7601"}
{{- if eq $role "registry" }}
- {name: AFMESH_HOST, value: "$(POD_IP)"}
{{- else if and (eq $role "router") (not (hasKey ($own.env | default dict) "AFMESH_HOST")) }}
- {name: AFMESH_HOST, value: 0.0.0.0} # `kubectl port-forward` comes by loopback
{{- end }}
{{- range $name, $key := $secrets }}
- name: {{ $name }}
  valueFrom:
    secretKeyRef: {name: {{ include "afmesh.secretName" $root | quote }}, key: {{ $key }}, optional: {{ ne $key "mesh-token" }}}
{{- end }}
{{- range $name, $value := mergeOverwrite $settings $values.env ($own.env | default dict) }}
- {name: {{ quote $name }}, value: {{ include "afmesh.text" $value }}}
{{- end }}
{{- end }}
