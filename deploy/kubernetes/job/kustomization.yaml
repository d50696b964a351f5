# Workers 0 to completions - 1. Worker I reads I.csv from your claim "rows".
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: fedshot
resources: [job.yaml]
