# A template for `kubectl create job`. It loads the logs into an empty Redis.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: dien-load
spec:
  schedule: "@yearly"
  suspend: true
  jobTemplate:
    spec:
      backoffLimit: 3
      template:
        metadata:
          labels: {app: dien-load}
        spec:
          restartPolicy: Never
          automountServiceAccountToken: false
          enableServiceLinks: false
          securityContext:
            runAsNonRoot: true
            fsGroup: 10001
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: load
              image: dien-train
              args: [load, --logs, $(DIEN_LOGS)]
              envFrom:
                - configMapRef: {name: dien}
                - secretRef: {name: dien-store, optional: true}
              env:
                - name: DIEN_REDIS_URL
                  valueFrom:
                    secretKeyRef: {name: dien, key: DIEN_REDIS_URL}
              resources:
                limits: {cpu: "2", memory: 4Gi}
              securityContext:
                allowPrivilegeEscalation: false
                readOnlyRootFilesystem: true
                capabilities: {drop: [ALL]}
              volumeMounts:
                - {name: tmp, mountPath: /tmp}
          volumes:
            - name: tmp
              emptyDir: {}
