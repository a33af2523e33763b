# Slicewise finds the least GPU that keeps the objective; see status.sizing.
apiVersion: slicewise.dev/v1alpha1
kind: InferenceService
metadata:
  name: measured
spec:
  model:
    uri: hf://sentence-transformers/all-MiniLM-L6-v2
  gpu:
    profile: auto
  slo:
    latency: 200ms
