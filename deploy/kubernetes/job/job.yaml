apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: outbox # saved signals, so that a worker's next pod sends the same bytes from any node
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: { storage: 1Gi }
---
apiVersion: batch/v1
kind: Job
metadata:
  name: workers
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  backoffLimitPerIndex: 5
  podFailurePolicy:
    rules:
      - action: FailIndex # status 2 is bad input, which no retry mends
        onExitCodes: { operator: In, values: [2] }
  template:
    metadata:
      labels: { app.kubernetes.io/name: fedshot-worker }
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: worker
          image: fedshot:local
          args:
            - send
            - /input/rows
            - --server=aggregator.fedshot.svc:50051
            - --ca=/secrets/ca.pem
            - --token-file=/secrets/token
            - --timeout=600
          env:
            - { name: no_grpc_proxy, value: aggregator.fedshot.svc } # in case the cluster gives pods a proxy
            - name: FEDSHOT_ID
              valueFrom:
                fieldRef: { fieldPath: "metadata.annotations['batch.kubernetes.io/job-completion-index']" }
          resources:
            requests: { cpu: 100m, memory: 128Mi }
            limits: { cpu: "1", memory: 1Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts: # of each volume, only this worker's own part
            - { name: rows, mountPath: /input/rows, subPathExpr: $(FEDSHOT_ID).csv, readOnly: true }
            - { name: secrets, mountPath: /secrets/ca.pem, subPath: ca.pem, readOnly: true }
            - { name: secrets, mountPath: /secrets/token, subPathExpr: worker-$(FEDSHOT_ID).token, readOnly: true }
            - { name: outbox, mountPath: /outbox, subPathExpr: $(FEDSHOT_ID) }
      volumes:
        - { name: rows, persistentVolumeClaim: { claimName: rows, readOnly: true } }
        - { name: secrets, secret: { secretName: workers, defaultMode: 0440 } }
        - { name: outbox, persistentVolumeClaim: { claimName: outbox } }
