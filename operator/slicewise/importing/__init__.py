"""Converting the manifests of other platforms."""
