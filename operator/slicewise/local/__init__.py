"""A real control plane on loopback, with nodes of our own: no Docker, no root."""
