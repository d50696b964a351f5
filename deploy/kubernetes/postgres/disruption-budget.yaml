apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: aggregator
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app.kubernetes.io/name: fedshot-aggregator }
