"""The questions, a topic to a file. A probe is given a newly opened card, in a process that ends after it."""

from srdlab.conform.probes import (
    arguments,
    capacity,
    completions,
    datagrams,
    local_errors,
    numbering,
    rdma,
    refusals,
    reported,
    rnr,
    teardown,
    wire,
)

TOPICS = [
    reported.topic,
    capacity.topic,
    refusals.topic,
    local_errors.topic,
    teardown.topic,
    rnr.topic,
    completions.topic,
    numbering.topic,
    rdma.topic,
    datagrams.topic,
    arguments.topic,
    wire.topic,
]
PROBES = [probe for topic in TOPICS for probe in topic.probes]
