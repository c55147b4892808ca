# Moves the events and impressions that the service has accepted into the logs.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: dien-collect
spec:
  schedule: "*/10 * * * *"
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 1
      activeDeadlineSeconds: 3600
      template:
        metadata:
          labels: {app: dien-collect}
        spec:
          restartPolicy: Never
          automountServiceAccountToken: false
          enableServiceLinks: false
          securityContext:
            runAsNonRoot: true
            fsGroup: 10001
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: collect
              image: dien-train
              args: [collect, --out, $(DIEN_LOGS)]
              envFrom:
                - configMapRef: {name: dien}
                - secretRef: {name: dien-store, optional: true}
              env:
                - name: DIEN_REDIS_URL
                  valueFrom:
                    secretKeyRef: {name: dien, key: DIEN_REDIS_URL}
              resources:
                limits: {cpu: "1", memory: 2Gi}
              securityContext:
                allowPrivilegeEscalation: false
                readOnlyRootFilesystem: true
                capabilities: {drop: [ALL]}
              volumeMounts:
                - {name: tmp, mountPath: /tmp}
          volumes:
            - name: tmp
              emptyDir: {}
