# The operator and the router. Build from the repository's root.
FROM python:3.11-slim AS build
RUN python -m venv /opt/slicewise
COPY . /source
RUN /opt/slicewise/bin/pip install --no-cache-dir /source

FROM python:3.11-slim
COPY --from=build /opt/slicewise /opt/slicewise
ENV PATH=/opt/slicewise/bin:$PATH PYTHONUNBUFFERED=1
USER 65532:65532
ENTRYPOINT ["slicewise"]
