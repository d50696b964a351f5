# Three aggregators on one PostgreSQL database, whose URL is in the secret "database".
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: fedshot
resources: [../aggregator, disruption-budget.yaml]
patches:
  - patch: |
      $patch: delete
      apiVersion: v1
      kind: PersistentVolumeClaim
      metadata: { name: state, namespace: fedshot }
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: { name: aggregator, namespace: fedshot }
      spec:
        replicas: 3
        strategy: { type: RollingUpdate }
        template:
          spec:
            containers:
              - name: aggregator
                env:
                  - name: FEDSHOT_STATE
                    value: null
                    valueFrom:
                      secretKeyRef: { name: database, key: url }
                volumeMounts:
                  - { mountPath: /state, $patch: delete }
            volumes:
              - { name: state, $patch: delete }
