# One replica on two p5.48xlarge nodes, over EFA. It has not run on real nodes.
apiVersion: slicewise.dev/v1alpha1
kind: InferenceService
metadata:
  name: large
spec:
  model:
    uri: s3://your-bucket/llama-3.1-405b
    cache: {claimName: weights}
  server:
    engine: vllm
    image: registry.example.com/vllm-efa:v0.32.0  # vLLM's image, with libfabric and aws-ofi-nccl added
    startupTimeout: 2h
  gpu:
    count: 8
    nodes: 2
    fabric:
      resources: {vpc.amazonaws.com/efa: 32, hugepages-2Mi: 5Gi}
  pod:
    serviceAccountName: models
    nodeSelector: {topology.kubernetes.io/zone: us-east-2a}  # EFA does not cross zones
  scaling:
    maxReplicas: 2
