apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: dien
spec:
  jobLabel: app # the alerts and the dashboard select job="dien"
  selector:
    matchLabels: {app: dien}
  endpoints:
    - {port: http, interval: 15s}
