# Shared volumes instead of an object store. User 10001 must be able to write both.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - claims.yaml
patches:
  - patch: |
      {apiVersion: v1, kind: ConfigMap, metadata: {name: dien}, data: {DIEN_MODEL: /models, DIEN_LOGS: /logs}}
  - target: {kind: Deployment, name: dien}
    patch: |
      - op: add
        path: /spec/template/spec/volumes/-
        value: {name: models, persistentVolumeClaim: {claimName: dien-models}}
      - op: add
        path: /spec/template/spec/containers/0/volumeMounts/-
        value: {name: models, mountPath: /models, readOnly: true}
  - target: {kind: CronJob, name: dien-train}
    patch: |
      - op: add
        path: /spec/jobTemplate/spec/template/spec/volumes/-
        value: {name: models, persistentVolumeClaim: {claimName: dien-models}}
      - op: add
        path: /spec/jobTemplate/spec/template/spec/containers/0/volumeMounts/-
        value: {name: models, mountPath: /models}
  - target: {kind: CronJob}
    patch: |
      - op: add
        path: /spec/jobTemplate/spec/template/spec/volumes/-
        value: {name: logs, persistentVolumeClaim: {claimName: dien-logs}}
      - op: add
        path: /spec/jobTemplate/spec/template/spec/containers/0/volumeMounts/-
        value: {name: logs, mountPath: /logs}
