"""Inject calls, counters, multi-receive, peek, shared atomics, accelerator memory and own rings, in a hunt."""

import errno
import re
from dataclasses import replace

import pytest
from srdlab._control import lib

from falsifying import changed, repeated, verdict
from srdlab.hunt import plan
from srdlab.hunt.coverage import Coverage
from srdlab.hunt.enums import Content, Kind
from srdlab.hunt.plan import Plan, Step
from srdlab.hunt.providers import ProviderChoice
from srdlab.hunt.runner import play
from srdlab.libfabric.terms import Flag
from support import runtime

SRD = ProviderChoice("srd")
INJECT, INJECT_WRITE = Step(1, 0, "send", 1, size=8, completion=False), Step(2, 0, "write", 1, size=8, completion=False)
PLAIN, MULTI = Step(3, 0, "send", 1, size=24), Step(4, 1, "recv", size=31, multi=True)
SHORT, LONG = Step(5, 0, "send", 1, size=10, tag=1), Step(6, 0, "send", 1, size=20, tag=1)
LOOK, CLAIM = Step(7, 1, "recv", tag=1, peek=True), Step(8, 1, "recv", size=20, tag=1, claim=True)
DISCARD, TOO_LATE = Step(9, 1, "recv", tag=1, discard=True), Step(10, 1, "recv", tag=1, peek=True)
ADD, FETCH, SWAP, RACER = (
    Step(number, 0, do, 1, size=32, shared=True, far_pieces=pieces)
    for number, do, pieces in ((11, "add", 1), (12, "fetch", 2), (13, "swap", 3), (14, "fetch", 1))
)
ACCEL = Step(15, 0, "write", 1, size=20000, pieces=2, accel=True, far_accel=True, delivery=True)
STEPS = (
    *(INJECT, INJECT_WRITE, PLAIN, SHORT, LONG, ADD, Step(20, 0, "poll", us=10**6), FETCH, RACER),
    *(Step(21, 0, "poll", us=10**6), SWAP, Step(22, 0, "count"), ACCEL),
    *(MULTI, Step(23, 1, "poll", us=10**6), LOOK, CLAIM, DISCARD, TOO_LATE),
)
START = lib.HUNT_SHARED_START  # to which ADD, FETCH, RACER and SWAP add 1, 4, 16 and 64


@pytest.fixture(scope="module")
def record():
    return play(Plan(steps=STEPS), SRD)


def ends(record, kind=Kind.COMPLETED):
    return {event.step: event for event in record.events if event.kind == kind}


def test_every_workload_runs(record):
    assert verdict(record) is None
    assert set(Coverage.of(record).workloads) == {"inject-call", "multi-recv", "peek", "shared-atomic", "accel"}
    completed = ends(record)
    assert (set(ends(record, Kind.COUNTED)), INJECT in completed) == ({INJECT, INJECT_WRITE}, False)
    parts = [(end.payload_of, end.buffer_offset) for step, end in completed.items() if step.of == MULTI.id]
    assert (parts, completed[MULTI].error) == ([(INJECT, 0), (PLAIN, 8)], 0)
    assert (completed[LOOK].length, completed[CLAIM].payload_of, completed[DISCARD].length) == (10, SHORT, 20)
    assert completed[TOO_LATE].error == errno.ENOMSG
    assert [completed[step].value - START for step in (FETCH, RACER, SWAP)] == [1, 5, 21]
    assert ends(record, Kind.TARGET_DATA)[ADD].value - START == 85
    assert completed[ACCEL].content == Content.INTACT


def counter(flag, **changes):
    def falsify(event):
        is_it = (event.kind, event.node, event.flags) == (Kind.COUNTER, 0, flag)
        return [event._replace(**{key: getattr(event, key) + by for key, by in changes.items()}) if is_it else event]

    return falsify


def part(message, **changes):
    return lambda event: [
        event._replace(**changes) if (event.kind, event.payload_of) == (Kind.COMPLETED, message) else event
    ]


def fetches(step, added):
    return changed(Kind.COMPLETED, step, value=START + added)


FALSIFICATIONS = [
    ("the FI_WRITE counter misses an inject", repeated(Kind.COUNTED, INJECT_WRITE, 0), counter(Flag.WRITE, length=-1)),
    ("the FI_SEND counter is wrong", counter(Flag.SEND, length=1)),
    ("the FI_READ error counter is wrong", counter(Flag.READ, data=1)),
    ("an inject has a completion", changed(Kind.COUNTED, INJECT, kind=Kind.REMOTE_CQE, flags=Flag.SEND)),
    ("a write leaves wrong data", changed(Kind.TARGET_DATA, INJECT_WRITE, content=Content.ZEROS)),
    ("a message is sent and never received", part(INJECT, kind=Kind.FINISHED)),
    ("two messages overlap in a multi-receive", part(PLAIN, buffer_offset=7)),
    ("a message overtakes another", part(INJECT, buffer_offset=24), part(PLAIN, buffer_offset=0)),
    ("a receive gets wrong data", part(PLAIN, content=Content.PARTIAL)),
    ("a receive ends twice", repeated(Kind.COMPLETED, MULTI, 2)),
    ("a peek misses a message", changed(Kind.COMPLETED, LOOK, error=errno.ENOMSG)),
    ("a peek skips a message", changed(Kind.COMPLETED, LOOK, length=20)),
    ("a peek sees a message that is not there", changed(Kind.COMPLETED, LOOK, length=11)),
    ("a peek reports the wrong source", changed(Kind.COMPLETED, LOOK, source=None)),
    ("a peek reports the wrong length", changed(Kind.PEEKED, CLAIM, length=20)),
    ("a peek reports the wrong tag", changed(Kind.COMPLETED, DISCARD, tag=2)),
    ("a receive fails with ENOMSG", changed(Kind.COMPLETED, CLAIM, error=errno.ENOMSG)),
    ("an atomic fetches the wrong values", changed(Kind.COMPLETED, FETCH, value=0)),
    ("an atomic fetches the wrong values", fetches(FETCH, 5)),  # from after its own sum
    ("an atomic fetches the wrong values", fetches(FETCH, 0)),  # from before a sum of long ago
    ("an atomic fetches the wrong values", fetches(FETCH, 65)),  # from the future
    ("two atomics each come before the other", fetches(RACER, 1)),
    ("an atomic leaves wrong data", changed(Kind.TARGET_DATA, ADD, value=START + 86)),  # a sum is applied twice
    ("an atomic leaves wrong data", changed(Kind.TARGET_DATA, ADD, value=START + 21)),  # the swap is not
    ("an atomic leaves wrong data", changed(Kind.TARGET_DATA, ADD, content=Content.CORRUPT)),  # in a later word
]


@pytest.mark.parametrize("row", FALSIFICATIONS, ids=lambda row: row[0])
def test_falsified_record_is_caught(record, row):
    what, *falsifications = row
    assert verdict(record, *falsifications) == what


def test_failed_swap_of_several_iovs_may_change_only_some():
    fault = Step(1, 0, "fault", spec="error:status=remote-abort,pkt=COMPARE_RTA,count=1")
    record = play(Plan(steps=(fault, SWAP)), SRD)
    assert (verdict(record), ends(record, Kind.TARGET_DATA)[SWAP].content) == (None, Content.CORRUPT)
    assert verdict(record, changed(Kind.TARGET_DATA, SWAP, value=START + 2)) == "an atomic leaves wrong data"


def test_driver_sees_wrong_data_in_accelerator_memory():
    record = play(Plan(steps=(Step(1, 0, "fault", spec="corrupt:op=write,offset=100"), ACCEL)), SRD)
    assert verdict(record) == "a write ends without its data in place"


def test_provider_without_hmem_gets_host_memory():
    record = play(Plan(steps=(ACCEL,)), ProviderChoice("efa", env=["FI_HMEM=system"]))
    assert (verdict(record), Coverage.of(record).workloads) == (None, {})


@pytest.mark.slow
@pytest.mark.versions
def test_closing_on_own_rings_waits_for_the_card_and_is_repeatable():
    """Upstream's fi_close waits for its RECEIPT, in a loop on the CQ's ring."""
    hold, receive = Step(1, 1, "fault", spec="delay:pkt=RECEIPT,time=1s"), Step(2, 1, "recv", size=24)
    steps = hold, receive, Step(4, 1, "wait", of=2), Step(5, 1, "reopen"), replace(PLAIN, delivery=True)
    choice = ProviderChoice("efa", str(runtime("libfabric-2.6")))
    first, second = (play(Plan(tunables=("USE_DATA_PATH_DIRECT=1",), steps=steps), choice) for _ in range(2))
    assert (verdict(first), len(first.fired), ends(first)[steps[-1]].error) == (None, 1, 0)
    assert [driver.own_rings for driver in first.drivers] == [True, True]
    assert first.events == second.events
    assert not any(driver.own_rings for driver in play(Plan(steps=steps), choice).drivers)


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([replace(LOOK, tag=None)], "a peek needs a 'tag'"),
        ([replace(MULTI, tag=1)], "multi = true does not go with 'tag'"),
        ([replace(INJECT, delivery=True)], "completion = false does not go with 'delivery'"),
        ([replace(ADD, id=number) for number in range(17)], "at most 16 atomics"),
    ],
)
def test_bad_plan_is_explained(tmp_path, steps, message):
    (tmp_path / "plan.toml").write_text(Plan(steps=tuple(steps)).as_toml())
    with pytest.raises(ValueError, match=re.escape(message)):
        plan.load(tmp_path / "plan.toml")
