apiVersion: apps/v1
kind: Deployment
metadata:
  name: dien
spec:
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1} # a surge would wait for a spare GPU
  template:
    spec:
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: dien
          resources:
            limits: {nvidia.com/gpu: 1, memory: 6Gi} # the engine process loads CUDA's libraries
