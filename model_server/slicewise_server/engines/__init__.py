"""Where tensors are computed."""
