# `large` wants a slice that the local cluster lacks, until pool.yaml cuts it. `measured` finds its own.
apiVersion: slicewise.dev/v1alpha1
kind: InferenceService
metadata:
  name: large
spec:
  model:
    uri: hf://distilbert/distilbert-base-uncased-finetuned-sst-2-english
  gpu:
    profile: 4g.40gb
---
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
