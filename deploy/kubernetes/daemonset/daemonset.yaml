apiVersion: v1
kind: Namespace
metadata:
  name: fedshot-nodes
  labels:
    # No stricter level allows a hostPath volume. The pods meet every other rule of "restricted".
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: workers
spec:
  selector:
    matchLabels: { app.kubernetes.io/name: fedshot-worker }
  template:
    metadata:
      labels: { app.kubernetes.io/name: fedshot-worker }
    spec:
      terminationGracePeriodSeconds: 1
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      # A DaemonSet restarts a container that ends, so the work is done first. Ready means counted.
      initContainers:
        - name: worker
          image: fedshot:local
          args:
            - send
            - /input/rows
            - --server=aggregator.fedshot.svc:50051
            - --ca=/secrets/ca.pem
            - --token-file=/secrets/token
            - --timeout=inf
          env:
            - { name: no_grpc_proxy, value: aggregator.fedshot.svc } # in case the cluster gives pods a proxy
            - name: FEDSHOT_ID
              valueFrom:
                fieldRef: { fieldPath: spec.nodeName }
          resources:
            requests: { cpu: 10m, memory: 128Mi }
            limits: { cpu: "1", memory: 1Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: rows, mountPath: /input/rows, readOnly: true }
            - { name: secrets, mountPath: /secrets/ca.pem, subPath: ca.pem, readOnly: true }
            - { name: secrets, mountPath: /secrets/token, subPathExpr: worker-$(FEDSHOT_ID).token, readOnly: true }
            - { name: outbox, mountPath: /outbox }
      containers:
        - name: counted
          image: fedshot:local
          command: [sleep, infinity]
          resources:
            requests: { cpu: 1m, memory: 16Mi }
            limits: { cpu: 100m, memory: 32Mi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
      volumes:
        - { name: rows, hostPath: { path: /var/lib/fedshot/rows.csv, type: File } }
        - { name: secrets, secret: { secretName: workers, defaultMode: 0440 } }
        - { name: outbox, hostPath: { path: /var/lib/fedshot/outbox, type: Directory } } # owned by 10001
