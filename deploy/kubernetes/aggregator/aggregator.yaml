apiVersion: v1
kind: Namespace
metadata:
  name: fedshot
  labels:
    pod-security.kubernetes.io/enforce: restricted
    pod-security.kubernetes.io/warn: restricted
---
apiVersion: v1
kind: Service
metadata:
  name: aggregator
spec:
  selector: { app.kubernetes.io/name: fedshot-aggregator }
  ports:
    - { name: grpc, port: 50051, targetPort: grpc }
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: state
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: { storage: 5Gi }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: aggregator
spec:
  replicas: 1
  strategy: { type: Recreate } # a SQLite state takes one aggregator at a time
  selector:
    matchLabels: { app.kubernetes.io/name: fedshot-aggregator }
  template:
    metadata:
      labels: { app.kubernetes.io/name: fedshot-aggregator }
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: aggregator
          image: fedshot:local
          args: [serve, /study/study.toml, "--listen=0.0.0.0:50051", --credentials=/secrets, --log=json]
          env:
            - { name: FEDSHOT_STATE, value: /state/state.db }
          ports:
            - { name: grpc, containerPort: 50051 }
          # The kubelet's own gRPC probe does not speak TLS.
          readinessProbe:
            exec: { command: [fedshot, health, --ca=/secrets/ca.pem] }
            timeoutSeconds: 10
          # These two ask only for the port, since a restart would not bring back a lost database.
          startupProbe:
            tcpSocket: { port: grpc }
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            tcpSocket: { port: grpc }
          resources:
            requests: { cpu: 500m, memory: 512Mi }
            limits: { cpu: "2", memory: 2Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: study, mountPath: /study, readOnly: true }
            - { name: secrets, mountPath: /secrets, readOnly: true }
            - { name: state, mountPath: /state }
      volumes:
        - { name: study, configMap: { name: study } }
        - { name: secrets, secret: { secretName: aggregator, defaultMode: 0440 } }
        - { name: state, persistentVolumeClaim: { claimName: state } }
