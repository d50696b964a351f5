# A worker on each node, with the node's name as its id and /var/lib/fedshot/rows.csv as its rows.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: fedshot-nodes
resources: [daemonset.yaml]
