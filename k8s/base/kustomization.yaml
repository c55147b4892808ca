apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - namespace.yaml
  - locations.yaml
  - deployment.yaml
  - service.yaml
  - scaling.yaml
  - network-policy.yaml
  - train.yaml
  - collect.yaml
  - load.yaml
