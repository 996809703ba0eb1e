"""What a disruption excuses in a hunt: only the operations that it overlaps, and never wrong bytes."""

import errno
import re
import shlex
from dataclasses import replace

import pytest

from falsifying import changed, repeated, verdict
from srdlab.hunt import reproducer, thoroughness
from srdlab.hunt.checker import judge
from srdlab.hunt.enums import Content, Kind
from srdlab.hunt.plan import Plan, Step
from srdlab.hunt.providers import ProviderChoice
from srdlab.hunt.runner import play
from support import srdlab

SRD, EFA = ProviderChoice("srd"), ProviderChoice("efa")
WRITE, READ = Step(1, 0, "write", 1, size=64), Step(2, 0, "read", 1, size=64)
SEND, RECEIVE = Step(3, 0, "send", 1, size=64, tag=1), Step(4, 1, "recv", size=64, tag=1)
A_SECOND = Step(10, 0, "poll", us=10**6), Step(11, 1, "poll", us=10**6)
ONE_ERROR = Step(20, 0, "fault", spec="error:status=remote-abort,op=read,count=1"), replace(READ, id=21)
LATER = {
    "removal": (Step(20, 0, "forget", 1),),
    "own reopening": (Step(20, 0, "reopen"),),
    "peer's reopening": (Step(20, 1, "reopen"),),
    "peer's death": (Step(20, 1, "die"),),
    "device error": ONE_ERROR,
}


def judged_as(provider, record):
    return replace(record, drivers=[replace(driver, provider=provider) for driver in record.drivers])


@pytest.mark.parametrize("provider", ["srd", "efa"])
@pytest.mark.parametrize("later", LATER)
def test_later_disruption_excuses_no_loss(provider, later):
    record = judged_as(provider, play(Plan(steps=(RECEIVE, WRITE, SEND, *A_SECOND, *LATER[later])), SRD))
    assert LATER[later][-1] in {event.step for event in record.events}
    assert verdict(record) is None
    assert verdict(record, changed(Kind.TARGET_DATA, WRITE, content=Content.ZEROS)) == "a write leaves wrong data"
    assert verdict(record, repeated(Kind.COMPLETED, RECEIVE, 0)) == "a message is sent and never received"
    assert thoroughness.operations(record)[thoroughness.CHECKED] == 3


@pytest.mark.parametrize("later", LATER)
def test_later_disruption_excuses_no_corrupt_write(later):
    record = play(Plan(steps=(Step(30, 0, "fault", spec="corrupt:op=write"), WRITE, *A_SECOND, *LATER[later])), SRD)
    assert verdict(record) == "a write leaves wrong data"


def test_write_that_its_target_never_polls_may_be_lost_but_not_wrong():
    steps = WRITE, Step(10, 1, "sleep", us=10**5), Step(11, 1, "die")
    record = play(Plan(device="c5n", steps=steps), SRD)
    assert [event.content for event in record.events if event.kind == Kind.TARGET_DATA] == [Content.ZEROS]
    assert (verdict(record), thoroughness.operations(record)) == (None, {thoroughness.EXCUSED: 1})
    assert verdict(record, changed(Kind.TARGET_DATA, WRITE, content=Content.PARTIAL)) is None
    assert verdict(record, changed(Kind.TARGET_DATA, WRITE, content=Content.CORRUPT)) == "a write leaves wrong data"


@pytest.mark.parametrize(
    "earlier", [ONE_ERROR, (Step(20, 1, "reopen"), Step(21, 0, "sleep", us=10**5), Step(22, 0, "meet", 1))]
)
def test_earlier_disruption_excuses_only_a_provider_that_is_not_resilient(earlier):
    record = play(Plan(steps=(*earlier, *A_SECOND, READ)), SRD)
    as_efa = judged_as("efa", record)
    fails = changed(Kind.COMPLETED, READ, error=errno.EIO), repeated(Kind.COUNTER, None, 0)
    assert verdict(record) is None
    assert verdict(record, *fails) == "a read fails with EIO"
    assert verdict(as_efa, *fails) is None
    assert verdict(replace(as_efa, resilient=True), *fails) == "a read fails with EIO"


def test_write_that_has_completed_outlasts_the_removal_of_its_initiators_address():
    """The target grants the write, and sleeps while the rest of it arrives."""
    write, forget = replace(WRITE, size=50000), Step(12, 1, "forget", 0)
    late = Step(13, 0, "sleep", us=10**6)
    steps = write, late, A_SECOND[1], Step(14, 1, "sleep", us=4 * 10**6), forget
    record = play(Plan(device="c5n", steps=steps), SRD)
    order = [
        event.step
        for event in record.events
        if (event.kind, event.step) in ((Kind.COMPLETED, write), (Kind.STARTED, forget))
    ]
    assert (order, verdict(record)) == ([write, forget], None)


def test_empty_message_is_not_taken_for_one_that_fails_later():
    first, second = Step(2, 0, "send", 1), Step(3, 0, "send", 1)
    steps = Step(1, 0, "fault", spec="partition:node=0,count=1"), first, second, Step(4, 1, "recv")
    record = play(Plan(path="direct", steps=steps), SRD)
    assert (verdict(record), record.statuses.total()) == (None, 1)


def test_empty_message_may_overtake_another_on_the_direct_path():
    first, second = Step(1, 0, "send", 1), Step(2, 0, "send", 1)
    record = play(Plan(path="direct", steps=(first, Step(3, 0, "wait", of=1), second, Step(4, 1, "recv"))), SRD)
    ends = {event.step: event.phase for event in record.events if event.kind == Kind.COMPLETED}
    assert ends[first] < ends[second]
    swaps = (first, READ), (second, first), (READ, second)
    assert verdict(record, *(changed(Kind.COMPLETED, old, step=new) for old, new in swaps)) is None


def test_receive_that_is_too_short_fails_both_sides_on_the_direct_path():
    record = play(Plan(path="direct", steps=(Step(1, 1, "recv", size=1), Step(2, 0, "send", 1, size=8))), SRD)
    assert (verdict(record), record.statuses["short-receive"]) == (None, 1)


def test_any_provider_can_be_held_to_the_resilient_rules(tmp_path):
    """Upstream waits for ever for the CTS of a peer that has died."""
    steps = replace(SEND, size=2**17), Step(10, 1, "poll", us=10**5), Step(11, 1, "die")
    plan, strict = Plan(steps=steps), replace(EFA, resilient=True)
    finding = judge(play(plan, strict))
    assert (finding.signature, verdict(play(plan, EFA))) == ("efa: a send never ends, after a peer's death", None)

    plan_file, test_file = reproducer.write(tmp_path, finding, plan, strict)
    assert "resilient=True" in test_file.read_text()
    command = reproducer.command(strict, "--plan", plan_file)
    done = srdlab(*command[1:], cwd=tmp_path)
    assert (done.returncode, finding.signature in done.stdout) == (1, True), shlex.join(command) + done.stderr
    assert re.search(
        r"fully checked: 0.0% of 1 operation\. .* 1 that failed or were cut off", " ".join(done.stdout.split())
    )
