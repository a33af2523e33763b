"""The fast paths of models that answer in one pass: shape buckets, CUDA graphs and overlapped copies."""
