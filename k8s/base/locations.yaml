# Where the models and the logs are. The store's credentials are in the Secret dien-store.
apiVersion: v1
kind: ConfigMap
metadata:
  name: dien
data:
  DIEN_MODEL: s3://dien/models
  DIEN_LOGS: s3://dien/logs
