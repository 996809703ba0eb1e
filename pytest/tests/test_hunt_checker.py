"""Each of the checker's rules can fire: a true record is falsified in one place."""

import errno
from dataclasses import replace

import pytest
from srdlab._control import lib

from falsifying import changed, repeated, verdict
from srdlab.hunt.checker import judge
from srdlab.hunt.enums import Content, Kind, Phase
from srdlab.hunt.plan import Plan, Step
from srdlab.hunt.providers import ProviderChoice
from srdlab.hunt.record import ETRUNC
from srdlab.hunt.runner import play
from srdlab.hunt.shrink import shrink

FIRST, SECOND = (Step(number, 0, "send", 1, size=100, tag=7, data=True) for number in (1, 2))
EARLY, LATE, SPARE = (Step(number, 1, "recv", size=100, tag=7) for number in (3, 4, 5))
WRITE, READ = Step(6, 0, "write", 1, size=64, data=True, delivery=True), Step(7, 0, "read", 1, size=64)
FETCH = Step(8, 0, "fetch", 1, size=8)
PLAN = Plan(steps=(EARLY, LATE, SPARE, FIRST, SECOND, WRITE, READ, FETCH))


@pytest.fixture(scope="module")
def record():
    true = play(PLAN, ProviderChoice("srd"))
    assert judge(true) is None
    return true


def gets(receive, message):
    return changed(Kind.COMPLETED, receive, payload_of=message, data=lib.HUNT_DATA_BASE + PLAN.steps.index(message))


def cancelled(receive):
    return changed(Kind.COMPLETED, receive, error=errno.ECANCELED, phase=Phase.CANCELLING, position=10**6)


FALSIFICATIONS = {
    "a send ends twice": [repeated(Kind.COMPLETED, FIRST, 2)],
    "a read never ends": [changed(Kind.COMPLETED, READ, kind=Kind.DISCARDED, phase=Phase.CLOSING)],
    "a read ends only when later traffic pushes it": [changed(Kind.COMPLETED, READ, phase=Phase.PINGING)],
    "a send hangs although it is matched": [changed(Kind.COMPLETED, FIRST, phase=Phase.HEALED)],
    "a receive hangs although it is matched": [changed(Kind.COMPLETED, EARLY, phase=Phase.HEALED)],
    "a target is told the wrong length or flags": [changed(Kind.REMOTE_CQE, WRITE, length=7)],
    "a send fails with EIO": [changed(Kind.COMPLETED, FIRST, error=errno.EIO)],
    "a send ends with the wrong flags": [changed(Kind.COMPLETED, FIRST, flags=0)],
    "a completion has a context that was never given": [changed(Kind.COMPLETED, READ, kind=Kind.BAD_CONTEXT)],
    "a receive reports the wrong length": [changed(Kind.COMPLETED, EARLY, length=99)],
    "a receive reports the wrong tag": [changed(Kind.COMPLETED, EARLY, tag=6)],
    "a receive reports the wrong source": [changed(Kind.COMPLETED, EARLY, source=None)],
    "a receive reports the wrong CQ data": [changed(Kind.COMPLETED, EARLY, data=1)],
    "a receive gets wrong data": [changed(Kind.COMPLETED, EARLY, content=Content.CORRUPT)],
    "a receive gets what was never sent": [changed(Kind.COMPLETED, EARLY, payload_of=WRITE)],
    "truncation is misreported": [changed(Kind.COMPLETED, EARLY, error=ETRUNC)],
    "a message arrives twice": [gets(LATE, FIRST)],
    "a message overtakes another": [gets(EARLY, SECOND), gets(LATE, FIRST)],
    "a receive overtakes another": [cancelled(EARLY)],
    "a message is sent and never received": [cancelled(LATE)],
    "a read ends without its data in place": [changed(Kind.COMPLETED, READ, content=Content.ZEROS)],
    "a write ends without its data in place": [changed(Kind.COMPLETED, WRITE, content=Content.ZEROS)],
    "an atomic fetches the wrong values": [changed(Kind.COMPLETED, FETCH, content=Content.CORRUPT)],
    "an atomic leaves wrong data": [changed(Kind.TARGET_DATA, FETCH, content=Content.ZEROS)],
    "a target is told of a write too early": [changed(Kind.REMOTE_CQE, WRITE, content=Content.ZEROS)],
    "a target is never told of a write with data": [repeated(Kind.REMOTE_CQE, WRITE, 0)],
    "a target is told of a write that was not made": [repeated(Kind.REMOTE_CQE, WRITE, 2)],
    "the FI_SEND counter is wrong": [changed(Kind.COUNTER, None, length=77)],
    "closing everything leaves a queue pair": [changed(Kind.TARGET_DATA, READ, kind=Kind.LEAK, call="a queue pair")],
}


@pytest.mark.parametrize("what", FALSIFICATIONS)
def test_falsified_record_is_caught(record, what):
    assert verdict(record, *FALSIFICATIONS[what]) == what


@pytest.mark.parametrize("changes", [{"error": ETRUNC}, {"length": 0, "source": None}])
def test_entry_without_a_payload_needs_a_message_that_explains_it(record, changes):
    falsify = changed(Kind.COMPLETED, EARLY, payload_of=None, content=Content.ZEROS, **changes)
    assert verdict(record, falsify) == "a receive gets what was never sent"


def test_disruption_excuses_no_earlier_failure():
    true = play(Plan(steps=(READ, Step(8, 0, "wait", of=READ.id), Step(9, 0, "reopen"))), ProviderChoice("srd"))
    assert verdict(true, changed(Kind.COMPLETED, READ, error=errno.EIO)) == "a read fails with EIO"


def test_slow_transfer_is_no_hang():
    steps = Step(1, 0, "fault", spec="delay:time=3s"), replace(EARLY, size=2**18), replace(FIRST, id=2, size=2**18)
    record = play(Plan(tunables=("TX_MIN_CREDITS=2",), steps=steps), ProviderChoice("srd"))
    assert judge(record) is None
    assert {event.phase for event in record.events if event.kind == Kind.COMPLETED and event.step in steps} == {
        Phase.FAULTY
    }


@pytest.mark.parametrize(
    ("fault", "step", "what"),
    [
        ("corrupt:pkt=EAGER_TAGRTM,offset=100", FIRST, "a receive gets wrong data"),
        ("corrupt:op=read", READ, "a read ends without its data in place"),
        ("corrupt:op=write", replace(WRITE, data=False, delivery=False), "a write leaves wrong data"),
    ],
)
def test_drivers_see_wrong_data(fault, step, what):
    assert judge(play(Plan(steps=(Step(9, 0, "fault", spec=fault), step)), ProviderChoice("srd"))).what == what


def test_shrinking_keeps_only_what_matters():
    def fails(plan):
        return any(step.do == "write" and step.data for step in plan.steps) and any(s.do == "read" for s in plan.steps)

    small = shrink(replace(PLAN, nodes=3, device="p5", tunables=("RUNT_SIZE=1",)), fails)
    assert small == Plan(steps=(Step(1, 0, "write", 1, size=8, data=True), Step(2, 0, "read", 1, size=8)))
