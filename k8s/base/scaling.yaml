apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: dien
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: dien}
  minReplicas: 2
  maxReplicas: 20
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 60}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: dien
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app: dien}
