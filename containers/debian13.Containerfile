# srdlab on Debian 13, with the distribution's libfabric, rdma-core, Open MPI and perftest.
ARG BASE=debian:13

FROM $BASE AS system
COPY ci/packages /usr/local/sbin/
RUN packages ca-certificates gcc libc6-dev python3-venv \
        ibverbs-utils libfabric-bin libfabric-dev libibverbs-dev libopenmpi-dev openmpi-bin perftest \
    && rm -rf /usr/local/sbin/packages /var/lib/apt/lists/* /var/cache/apt/archives/*.deb

FROM system AS build
WORKDIR /src
COPY Makefile ./
COPY ci/debian-mirror ci/packages ci/python ci/set-run-path ci/stack ci/tools ci/
# Both secrets are optional. They carry a site's own package index and its certificates.
RUN --mount=type=secret,id=pip.conf,target=/etc/pip.conf --mount=type=secret,id=certificates \
    ci/packages make && make stack
COPY . .
RUN --mount=type=secret,id=pip.conf,target=/etc/pip.conf --mount=type=secret,id=certificates \
    python3 -m venv /opt/venv && /opt/venv/bin/pip install --no-cache-dir . pytest-xdist

FROM system
COPY --from=build /opt/venv /opt/venv
COPY containers/test_image.py containers/test_distribution.py pytest/tests/programs/allreduce.c /opt/checks/
ENV PATH=/opt/venv/bin:$PATH
RUN useradd --create-home --uid 1000 ci
USER ci
WORKDIR /home/ci
CMD ["srdlab", "test"]
