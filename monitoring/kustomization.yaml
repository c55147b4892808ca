# An optional component for the overlays in k8s/. It needs the Prometheus Operator.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - alerts.yaml
  - service-monitor.yaml
configMapGenerator:
  - name: dien-dashboard
    files: [dien.json=grafana/dashboard.json]
    options:
      disableNameSuffixHash: true
      labels: {grafana_dashboard: "1"} # for Grafana's sidecar
