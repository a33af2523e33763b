# One replica on two A3 Ultra nodes, over GPUDirect RDMA. It has not run on real nodes.
# GKE has its own annotation for networks, and installs NCCL's plugin on the node, so the namespace must be privileged.
apiVersion: slicewise.dev/v1alpha1
kind: InferenceService
metadata:
  name: large
spec:
  model:
    uri: gs://your-bucket/llama-3.1-405b
    cache: {claimName: weights}
  server:
    engine: vllm
    startupTimeout: 2h
  gpu:
    count: 8
    nodes: 2
    fabric: {}
  pod:
    serviceAccountName: models
    annotations:
      networking.gke.io/default-interface: eth0
      networking.gke.io/interfaces: >-
        [{"interfaceName": "eth0", "network": "default"},
        {"interfaceName": "eth2", "network": "rdma-0"}, {"interfaceName": "eth3", "network": "rdma-1"},
        {"interfaceName": "eth4", "network": "rdma-2"}, {"interfaceName": "eth5", "network": "rdma-3"},
        {"interfaceName": "eth6", "network": "rdma-4"}, {"interfaceName": "eth7", "network": "rdma-5"},
        {"interfaceName": "eth8", "network": "rdma-6"}, {"interfaceName": "eth9", "network": "rdma-7"}]
    env:  # Add the other variables that your nodes' /home/kubernetes/bin/gib/scripts/set_nccl_env.sh sets.
      - {name: NCCL_NET, value: gIB}
      - {name: LD_LIBRARY_PATH, value: "/usr/local/gib/lib64:/usr/local/nvidia/lib64"}
    volumes:
      - {name: gib, hostPath: {path: /home/kubernetes/bin/gib}}
    volumeMounts:
      - {name: gib, mountPath: /usr/local/gib, readOnly: true}
  scaling:
    maxReplicas: 2
