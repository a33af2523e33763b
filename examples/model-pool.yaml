# Two models that share the pods of one pool. Each is loaded on its first request, and evicted when memory runs out.
apiVersion: slicewise.dev/v1alpha1
kind: ModelPool
metadata:
  name: small
spec:
  gpu:
    memory: 8Gi  # the cheapest card or MIG partition that has that much
  scaling:
    maxReplicas: 3
---
apiVersion: slicewise.dev/v1alpha1
kind: InferenceService
metadata:
  name: pooled-embeddings
spec:
  model:
    uri: hf://sentence-transformers/all-MiniLM-L6-v2
  modelPool: small
---
apiVersion: slicewise.dev/v1alpha1
kind: InferenceService
metadata:
  name: pooled-sentiment
spec:
  model:
    uri: hf://distilbert/distilbert-base-uncased-finetuned-sst-2-english
  modelPool: small
