# A tag builds and tests the image natively on each architecture, and drafts a release. It pushes to no registry.
name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

env:
  RUSTUP_TOOLCHAIN: 1.95.0

jobs:
  build:
    strategy:
      matrix:
        include:
          - {architecture: amd64, runner: ubuntu-22.04}
          - {architecture: arm64, runner: ubuntu-22.04-arm}
    runs-on: ${{ matrix.runner }}
    env:
      ARCHITECTURE: ${{ matrix.architecture }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Install the tools
        run: |
          rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
          sudo apt-get update
          sudo apt-get install --yes bubblewrap glibc-source libc6-dev
      - run: hack/image.sh --test
      - name: Collect the files, with the sources that their licences call for
        run: |
          mkdir dist
          cp target/image/csi-provisioner "dist/csi-provisioner-linux-$ARCHITECTURE"
          cp target/image/csi-provisioner.tar "dist/csi-provisioner-image-$ARCHITECTURE.tar"
          cargo vendor --locked --quiet target/crates
          tar -czf "dist/third-party-sources-$ARCHITECTURE.tar.gz" -C target crates -C /usr/src glibc
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.architecture }}
          path: dist

  audit:
    runs-on: ubuntu-22.04
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - run: cargo install --locked cargo-deny@0.19.0
      - run: cargo deny --locked check

  draft:
    needs: [build, audit]
    runs-on: ubuntu-22.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - name: Draft the release
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          sha256sum -- *-*64* >SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --draft --verify-tag --generate-notes ./*
