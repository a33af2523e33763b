"""One address for every model in a namespace. It needs the API server only to learn of changes."""
