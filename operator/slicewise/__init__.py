"""Slicewise: a Kubernetes operator for GPU inference."""
