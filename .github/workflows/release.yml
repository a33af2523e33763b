# Publishes both images and the chart when a tag such as v0.2.0 is pushed.
name: Release

on:
  push:
    tags: ["v[0-9]+.[0-9]+.[0-9]+*"]

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    outputs:
      version: ${{ steps.names.outputs.version }}
      registry: ${{ steps.names.outputs.registry }}
    steps:
      - uses: actions/checkout@v5
        with: {fetch-depth: 0, persist-credentials: false}  # The upgrade tests install the previous release.
      - id: names
        name: Check that the tag is the version of the package and of the chart
        run: |
          version="${GITHUB_REF_NAME#v}"
          grep -qxF "version = \"$version\"" pyproject.toml
          grep -qxF "version: $version" helm/slicewise/Chart.yaml
          echo "version=$version" >> "$GITHUB_OUTPUT"
          echo "registry=ghcr.io/${GITHUB_REPOSITORY_OWNER,,}" >> "$GITHUB_OUTPUT"
      - uses: actions/setup-python@v6
        with: {python-version: "3.11"}
      - run: .ci/run

  images:
    needs: check
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    permissions: {contents: read, packages: write}
    strategy:
      matrix:
        include:
          - {image: slicewise-operator, dockerfile: operator/Dockerfile}
          - {image: slicewise-server, dockerfile: model_server/Dockerfile}
    steps:
      - name: Make room for torch's CUDA libraries
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/ghc
      - uses: actions/checkout@v5
        with: {persist-credentials: false}
      - uses: docker/setup-buildx-action@v3
      - uses: docker/login-action@v3
        with:
          registry: ghcr.io
          username: ${{ github.actor }}
          password: ${{ github.token }}
      - uses: docker/build-push-action@v6
        with:
          context: .
          file: ${{ matrix.dockerfile }}
          tags: ${{ needs.check.outputs.registry }}/${{ matrix.image }}:${{ needs.check.outputs.version }}
          labels: org.opencontainers.image.source=${{ github.server_url }}/${{ github.repository }}
          push: true

  # The chart comes last, so that it never names an image that is missing.
  chart:
    needs: [check, images]
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions: {contents: read, packages: write}
    env:
      REGISTRY: ${{ needs.check.outputs.registry }}
      VERSION: ${{ needs.check.outputs.version }}
    steps:
      - uses: actions/checkout@v5
        with: {persist-credentials: false}
      - uses: azure/setup-helm@v4
      - name: Package the chart with the names of the published images
        run: |
          sed -Ei "s#localhost/(slicewise-(operator|server)):[^ \"]+#$REGISTRY/\1:$VERSION#" helm/slicewise/values.yaml
          helm template slicewise helm/slicewise | grep -F "$REGISTRY/slicewise-server:$VERSION"
          helm package helm/slicewise --app-version "$VERSION" --destination dist
      - name: Publish it
        env:
          TOKEN: ${{ github.token }}
        run: |
          helm registry login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<< "$TOKEN"
          helm push "dist/slicewise-$VERSION.tgz" "oci://$REGISTRY/charts"
