"""Our Triton kernels. Triton comes with torch's CUDA builds, so each module is imported only when it is used."""
