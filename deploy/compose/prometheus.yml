global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: afmesh
    authorization:
      credentials_file: /tmp/api-key
    static_configs:
      - targets: ["router:8000"] # it reports for the whole mesh
