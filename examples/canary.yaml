# Apply this over sentiment.yaml, and send traffic. The pinned revision is checked in shadow, goes to 10% of
# requests and then 50%, and waits there for `slicewise promote sentiment`.
apiVersion: slicewise.dev/v1alpha1
kind: InferenceService
metadata:
  name: sentiment
spec:
  model:
    uri: hf://distilbert/distilbert-base-uncased-finetuned-sst-2-english@714eb0fa89d2f80546fda750413ed43d93601a13
  gpu:
    profile: 1g.10gb
  scaling:
    minReplicas: 1
    maxReplicas: 3
  rollout:
    shadow: {percent: 20, minAgreement: 0.98}
    steps:
      - {percent: 10, hold: 30s}
      - {percent: 50, hold: 30s, approval: true}
    gates:
      maxErrorIncrease: 0.01
      maxSlowdown: 0.2
    deadline: 15m
    onInconclusive: Rollback
