# To use an external Redis, omit this component and put its URL in the Secret.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - redis.yaml
