# Both need a storage class that several nodes can mount, such as NFS.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: dien-models
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 20Gi}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: dien-logs
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 50Gi}
