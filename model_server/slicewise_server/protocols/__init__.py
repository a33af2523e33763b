"""The wire formats and routes."""
