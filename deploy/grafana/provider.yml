# `stagemesh deploy` overwrites this file.
apiVersion: 1
providers:
  - name: stagemesh
    type: file
    options: {path: /etc/grafana/dashboards}
