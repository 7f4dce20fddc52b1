# Publishes the wheels, the archives, the image and the chart for a tag such as v0.1.0.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

env:
  REGISTRY: ghcr.io

jobs:
  test:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
      - name: Check that the tag is the version of the program and of the chart
        run: |
          grep -Fx "version = \"${GITHUB_REF_NAME#v}\"" Cargo.toml
          grep -Fx "version: ${GITHUB_REF_NAME#v}" deploy/chart/Chart.yaml
          grep -Fx "appVersion: ${GITHUB_REF_NAME#v}" deploy/chart/Chart.yaml
      - run: rustup default 1.95
      - run: .ci/run

  build:
    needs: test
    strategy:
      matrix:
        include:
          - { architecture: amd64, runner: ubuntu-24.04 }
          - { architecture: arm64, runner: ubuntu-24.04-arm }
    runs-on: ${{ matrix.runner }}
    permissions:
      contents: read
      packages: write
    steps:
      - uses: actions/checkout@v5
      - uses: docker/setup-buildx-action@v3
      - uses: docker/login-action@v3
        with:
          registry: ${{ env.REGISTRY }}
          username: ${{ github.actor }}
          password: ${{ github.token }}
      - name: Build the image, and pack its own binary
        env:
          ARCHITECTURE: ${{ matrix.architecture }}
        run: |
          image=$REGISTRY/${GITHUB_REPOSITORY,,}:${GITHUB_REF_NAME#v}-$ARCHITECTURE
          docker buildx build --file deploy/Dockerfile --sbom=true --tag "$image" --push .
          docker cp "$(docker create "$image")":/usr/local/bin/usher "$RUNNER_TEMP/usher"
          deploy/release.sh --binary "$RUNNER_TEMP/usher"
      - uses: actions/upload-artifact@v4
        with:
          name: dist-${{ matrix.architecture }}
          path: dist

  publish:
    needs: build
    runs-on: ubuntu-24.04
    environment: release
    permissions:
      contents: write
      packages: write
      id-token: write
    steps:
      - uses: actions/checkout@v5
      - uses: actions/download-artifact@v5
        with:
          pattern: dist-*
          merge-multiple: true
          path: dist
      - uses: docker/login-action@v3
        with:
          registry: ${{ env.REGISTRY }}
          username: ${{ github.actor }}
          password: ${{ github.token }}
      - name: List every crate that goes into the binary
        uses: anchore/sbom-action@v0
        with:
          file: Cargo.lock
          format: spdx-json
          output-file: dist/usher.spdx.json
          upload-artifact: false
          upload-release-assets: false
      - name: Publish the image, and a chart that names it
        run: |
          repository=$REGISTRY/${GITHUB_REPOSITORY,,} version=${GITHUB_REF_NAME#v}
          docker buildx imagetools create --tag "$repository:$version" "$repository:$version"-{amd64,arm64}
          yq --inplace ".image.repository = \"$repository\"" deploy/chart/values.yaml
          helm package deploy/chart --destination dist
          helm push "dist/usher-$version.tgz" "oci://$REGISTRY/${GITHUB_REPOSITORY_OWNER,,}/charts"
      - name: Publish the files with their checksums
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          mkdir wheels && cp dist/*.whl wheels
          (cd dist && sha256sum -- *.whl *.tar.gz *.tgz *.json >SHA256SUMS)
          gh release create "$GITHUB_REF_NAME" --verify-tag --notes "See CHANGELOG.md." dist/*
      - uses: pypa/gh-action-pypi-publish@release/v1
        with:
          packages-dir: wheels
