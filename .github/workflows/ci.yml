# Each job is one script of ci/lanes. The hardware lane needs cards: see ci/examples/hardware.sbatch.
name: CI
on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  lane:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    container:
      image: debian:12
      options: --init --shm-size=1g
    strategy:
      fail-fast: false
      matrix:
        lane: [lint, unit, model, sanitizers, fuzz, versions, bench, consumers, packaging, aarch64, rxe]
    steps:
      - run: apt-get update && apt-get install -y --no-install-recommends bzip2 ca-certificates git make
      - uses: actions/checkout@v4
      - if: matrix.lane == 'rxe'
        run: ci/packages qemu-system-x86
      - run: ci/lanes/${{ matrix.lane }}

  container:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        debian: [12, 13]
    env:
      DEBIAN: ${{ matrix.debian }}
      ENGINE: docker
    steps:
      - uses: actions/checkout@v4
      - run: ci/lanes/container
