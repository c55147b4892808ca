# Publishes to the registry that the serving pods poll. The job fails if the version is not promoted.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: dien-train
spec:
  schedule: "0 3 * * *"
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 0 # the same log would give the same model
      activeDeadlineSeconds: 72000
      template:
        metadata:
          labels: {app: dien-train}
        spec:
          restartPolicy: Never
          automountServiceAccountToken: false
          enableServiceLinks: false
          securityContext:
            runAsNonRoot: true
            fsGroup: 10001
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: train
              image: dien-train
              command: [sh, -c]
              args:
                - |
                  dien train --logs "$DIEN_LOGS" --from "$DIEN_MODEL" --out "$DIEN_MODEL"
                  exit_code=$?
                  dien prune --model "$DIEN_MODEL" --keep 7 && exit $exit_code
              envFrom:
                - configMapRef: {name: dien}
                - secretRef: {name: dien-store, optional: true}
              env:
                - name: OMP_NUM_THREADS # otherwise torch starts a thread for each of the node's cores
                  valueFrom:
                    resourceFieldRef: {resource: limits.cpu}
              resources:
                limits: {cpu: "4", memory: 8Gi}
              securityContext:
                allowPrivilegeEscalation: false
                readOnlyRootFilesystem: true
                capabilities: {drop: [ALL]}
              volumeMounts:
                - {name: tmp, mountPath: /tmp}
          volumes:
            - name: tmp
              emptyDir: {}
