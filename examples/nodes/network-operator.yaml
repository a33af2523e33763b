# One replica on two nodes of eight GPUs, over InfiniBand, with NVIDIA's Network Operator. It has not run on real nodes.
apiVersion: slicewise.dev/v1alpha1
kind: InferenceService
metadata:
  name: large
spec:
  model:
    uri: hf://meta-llama/Llama-3.1-405B-Instruct
    secretName: hugging-face
    cache: {claimName: weights}  # ReadWriteMany, so that the group downloads the model once
  server:
    engine: vllm
    startupTimeout: 2h
  gpu:
    count: 8
    nodes: 2
    fabric:
      resources: {rdma/rdma_shared_device_a: 1}  # as named in your NicClusterPolicy
      networks: [ipoib]  # your IPoIBNetwork
  scaling:
    maxReplicas: 2
