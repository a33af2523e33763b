# Name the latency that you need, and nothing else. With minReplicas 0 it also sleeps when idle.
apiVersion: slicewise.dev/v1alpha1
kind: InferenceService
metadata:
  name: sentiment
spec:
  model:
    uri: hf://distilbert/distilbert-base-uncased-finetuned-sst-2-english
  gpu: {profile: 1g.10gb}
  slo: {latency: 300ms, percentile: 99}
  scaling: {minReplicas: 0}
