"""Thin clients of the API server, Prometheus and the routers. They decide nothing."""
