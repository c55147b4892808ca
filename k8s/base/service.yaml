apiVersion: v1
kind: Service
metadata:
  name: dien
  labels: {app: dien}
spec:
  selector: {app: dien}
  ports:
    - {name: http, port: 8000, targetPort: http}
