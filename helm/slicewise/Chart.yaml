apiVersion: v2
name: slicewise
description: A Kubernetes operator that serves, scales and rolls out models on GPU slices
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
