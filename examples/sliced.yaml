# The local cluster lacks this slice, until pool.yaml cuts it.
apiVersion: slicewise.dev/v1alpha1
kind: InferenceService
metadata:
  name: large
spec:
  model:
    uri: hf://distilbert/distilbert-base-uncased-finetuned-sst-2-english
  gpu:
    profile: 4g.40gb
