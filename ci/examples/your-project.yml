# A GitHub Actions workflow that runs another project's tests on the model.
# Set the repository variable SRDLAB_GIT to the URL of srdlab's repository, and replace the last three steps.
name: EFA
on: [push, pull_request]

jobs:
  efa:
    runs-on: ubuntu-24.04
    container:
      image: debian:13
      options: --init --shm-size=1g
    steps:
      - name: Install srdlab
        env:
          SRDLAB_GIT: ${{ vars.SRDLAB_GIT }}
        run: |
          apt-get update
          apt-get install -y --no-install-recommends ca-certificates git python3-dev python3-venv build-essential cmake \
              ninja-build pkg-config autoconf automake libtool patchelf xz-utils libnl-3-dev libnl-route-3-dev libpci-dev \
              ibverbs-utils libfabric-bin libfabric-dev libibverbs-dev perftest
          python3 -m venv /opt/venv
          /opt/venv/bin/pip install "git+$SRDLAB_GIT"
          echo /opt/venv/bin >>"$GITHUB_PATH"
      - uses: actions/checkout@v4
      - run: srdlab doctor
      # With --strict, a run fails if the card carried nothing, a fault never fired, or the card was misused.
      - run: srdlab pair --strict -- fi_rdm_tagged_pingpong -p efa -v -I 100
      - run: srdlab pair --strict --fault chaos -- fi_rdm_tagged_pingpong -p efa -v -I 100
      - run: srdlab pair --strict --fault mr-exhausted:node=0,size=2M..8M -- srdlab-transfer
