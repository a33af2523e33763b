# Reports how the H100s could be cut for the pods that wait. With mode Apply, it cuts them.
apiVersion: slicewise.dev/v1alpha1
kind: GPUPool
metadata:
  name: h100
spec:
  nodeSelector:
    nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3
  mode: Plan
  maxUnavailable: 1
  pricePerHour: 3
