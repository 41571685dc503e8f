apiVersion: 1
providers:
  - name: icd
    type: file
    options:
      path: /etc/grafana/provisioning/dashboards
