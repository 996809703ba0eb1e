# srdlab on Debian 12, whose own libfabric and rdma-core are too old, with the stack inside the package.
ARG BASE=debian:12

FROM $BASE AS system
COPY ci/packages /usr/local/sbin/
RUN packages ca-certificates gcc libc6-dev python3-venv libnl-route-3-200 libpci3 \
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
COPY containers/test_image.py /opt/checks/
ENV PATH=/opt/venv/bin:$PATH
RUN useradd --create-home --uid 1000 ci
USER ci
WORKDIR /home/ci
CMD ["srdlab", "test"]
