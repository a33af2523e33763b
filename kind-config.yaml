# A cluster for `make kind`. It has no GPUs, so use examples that ask for none.
kind: Cluster
apiVersion: kind.x-k8s.io/v1alpha4
name: slicewise
nodes:
  - role: control-plane
