"""Which GPUs there are, how they may be cut, and when."""
