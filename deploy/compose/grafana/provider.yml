apiVersion: 1

providers:
  - name: afmesh
    type: file
    options:
      path: /etc/grafana/dashboards
