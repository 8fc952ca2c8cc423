global:
  scrape_interval: 5s

scrape_configs:
  - job_name: afmesh
    authorization:
      credentials_file: /tmp/api-key
    static_configs:
      - targets: ["router:8000"] # it reports for the whole mesh
