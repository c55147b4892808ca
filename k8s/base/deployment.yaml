apiVersion: apps/v1
kind: Deployment
metadata:
  name: dien
spec:
  minReadySeconds: 5
  strategy:
    rollingUpdate: {maxSurge: 25%, maxUnavailable: 0}
  selector:
    matchLabels: {app: dien}
  template:
    metadata:
      labels: {app: dien}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # otherwise the Service would set DIEN_PORT to a URL
      terminationGracePeriodSeconds: 30 # the drain, then 15 s for requests in flight
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: dien}
      containers:
        - name: dien
          image: dien-cpu
          args: [serve]
          envFrom:
            - configMapRef: {name: dien}
            - secretRef: {name: dien}
            - secretRef: {name: dien-store, optional: true}
          env:
            - {name: DIEN_WORKERS, value: "2"}
            - {name: DIEN_DRAIN_SECONDS, value: "5"}
          # Requests default to the limits. Threads follow the CPU limit.
          resources:
            limits: {cpu: "2", memory: 3Gi} # enough for a million items during a model swap
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: tmp
          emptyDir: {}
