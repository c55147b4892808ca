apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: dien
resources:
  - ../base
components:
  - ../redis
  # - ../../monitoring
  # - ../volumes
images:
  - {name: dien-cpu, newName: registry.example.com/dien-cpu, newTag: 0.1.0}
  - {name: dien-train, newName: registry.example.com/dien-train, newTag: 0.1.0}
