"""This package is the server of a ModelPool's pod. It serves many models, and loads and evicts them by demand."""
