# A whole mesh on the CPU: `docker compose up`. See docs/deployment.md.
name: afmesh

x-environment: &environment
  AFMESH_REGISTRY: registry:7600
  AFMESH_HEALTH_ADDRESS: 127.0.0.1:7601
  HF_HOME: /models
  HF_HUB_OFFLINE:
  HF_TOKEN:
  OTEL_EXPORTER_OTLP_ENDPOINT:
  COLLECTOR_IF_PRESENT: jaeger # a profile cannot set variables, so the entrypoint looks for it

x-healthcheck: &healthcheck
  test: [CMD, afmesh-healthy, "127.0.0.1:7601"]
  interval: 5s
  timeout: 10s
  start_period: 1h # a download can take that long; the first success ends it

x-member: &member
  image: afmesh:cpu
  pull_policy: never # the registry service builds it
  user: ${RUN_AS:-1000:1000}
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  init: true # as process 1, Python would ignore SIGTERM while it imports torch
  restart: unless-stopped
  stop_grace_period: 40s # draining takes up to 30
  env_file:
    - {path: .env, required: false}
  environment: *environment
  healthcheck: *healthcheck
  volumes:
    - ${HF_HOME:-models}:/models
    - token:/run/afmesh

# Services can start in any order. `depends_on` is for stopping: the router drains while the workers still serve.
services:
  registry:
    <<: *member
    build:
      context: ../..
      dockerfile: deploy/image/Dockerfile
      target: base
      args:
        BASE_IMAGE: ${BASE_IMAGE:-python:3.12-slim-bookworm}
        TORCH_INDEX: ${TORCH_INDEX:-}
    command: [registry, --host, 0.0.0.0, --port, "7600"]
    environment:
      <<: *environment
      AFMESH_MODEL: ${MODEL:-ibm-granite/granite-3.1-1b-a400m-instruct}
    depends_on:
      jaeger: {condition: service_started, required: false}

  ffn:
    <<: *member
    command: [ffn]
    stop_grace_period: 610s # it serves for up to 600 while its successor loads
    depends_on:
      registry: {condition: service_healthy} # so that a wrong MODEL fails `up`

  attention:
    <<: *member
    command: [attention]
    environment:
      <<: *environment
      # Each container has a host name of its own, so the workers cannot tell that they share their cores.
      AFMESH_MICROBATCHES: ${AFMESH_MICROBATCHES:-1}
    depends_on: [ffn]

  router:
    <<: *member
    command: [router, --host, 0.0.0.0, --port, "8000"]
    environment:
      <<: *environment
      AFMESH_API_KEY:
    ports: ["127.0.0.1:8000:8000"]
    healthcheck:
      <<: *healthcheck
      test: [CMD, afmesh-healthy, "127.0.0.1:8000"] # the whole mesh: a request would succeed
    depends_on: [attention]

  jaeger:
    profiles: [observe]
    image: jaegertracing/jaeger:2.15.0
    restart: unless-stopped
    ports: ["127.0.0.1:16686:16686"]

  prometheus:
    profiles: [observe]
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    # /metrics takes the API key, and Prometheus reads no variables in its settings. Of several keys it gets the first.
    entrypoint:
      - sh
      - -c
      - printf %s "$$AFMESH_API_KEY" | head -n 1 >/tmp/api-key && exec prometheus --config.file=/etc/prometheus/prometheus.yml
    environment:
      AFMESH_API_KEY:
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./alerts.yml:/etc/prometheus/alerts.yml:ro

  grafana:
    profiles: [observe]
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    environment: # anyone on this host may look, and there is no account with a default password
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/afmesh.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/datasource.yml:/etc/grafana/provisioning/datasources/afmesh.yml:ro
      - ./grafana/provider.yml:/etc/grafana/provisioning/dashboards/afmesh.yml:ro
      - ./grafana/dashboard.json:/etc/grafana/dashboards/afmesh.json:ro
    depends_on: [prometheus]

volumes:
  models:
  token:
