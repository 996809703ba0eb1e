"""The probes, one topic in each file. Each probe gets a newly opened card, in a process of its own."""

from srdlab.conform.probes import (
    arguments,
    capacity,
    comp_counters,
    completions,
    datagrams,
    local_errors,
    numbering,
    rdma,
    refusals,
    reported,
    rnr,
    speed,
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
    comp_counters.topic,
    numbering.topic,
    rdma.topic,
    datagrams.topic,
    arguments.topic,
    wire.topic,
    speed.topic,
]
PROBES = [probe for topic in TOPICS for probe in topic.probes]
