# One aggregator, with its state on a volume. docs/deployment.md makes the study and the secrets that it needs.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: fedshot
resources: [aggregator.yaml]
