apiVersion: 1
providers:
  - name: dien
    type: file
    options: {path: /dashboards}
