# The model server. Build from the repository's root.
# torch brings its own CUDA libraries, and NVIDIA's container toolkit mounts the driver.
FROM python:3.11-slim AS build
ARG TORCH=torch==2.13.0
# The default index has torch's CUDA 13 builds, which need driver 580. PyTorch's own has CUDA 12 builds too.
ARG TORCH_INDEX=
RUN python -m venv /opt/slicewise \
    && /opt/slicewise/bin/pip install --no-cache-dir ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} $TORCH
COPY . /source
ARG EXTRAS=onnxruntime,openvino,tabular
RUN /opt/slicewise/bin/pip install --no-cache-dir "/source[server,$EXTRAS]"

FROM python:3.11-slim
# Triton and torch.compile build their kernels at run time, with this compiler and the base image's Python headers.
# They keep them under HOME and TMPDIR, which a pod points at a writable volume. LightGBM needs libgomp.
RUN apt-get update && apt-get install -y --no-install-recommends g++ libgomp1 && rm -rf /var/lib/apt/lists/*
COPY --from=build /opt/slicewise /opt/slicewise
# GKE mounts the driver under /usr/local/nvidia, where neither the loader nor Triton looks by itself.
ENV PATH=/opt/slicewise/bin:$PATH PYTHONUNBUFFERED=1 LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility HOME=/tmp USER=slicewise
USER 65532:65532
ENTRYPOINT ["slicewise-server"]
