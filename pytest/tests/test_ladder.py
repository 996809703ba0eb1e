"""How a ladder diagram folds RNR NAKs."""

from dataclasses import replace

from srdlab.control.trace import ladder, reader
from srdlab.control.trace.reader import Event, Flag, Kind
from support import srdlab

SEND = replace(Event(0, b"", *[0] * len(reader.HEADER_FIELDS)), kind=Kind.PACKET, node=1, length=8)
RETRIED = replace(SEND, status=10, flags=Flag.WILL_RETRY)
FAILED = replace(SEND, status=10)


def labels(*events):
    timed = [replace(event, time_ns=index * 10**6) for index, event in enumerate(events)]
    return [row.label for row in ladder.rows(timed)]


def test_a_spell_of_rnr_takes_two_rows(tmp_path):
    fault, path = "rnr:to=0,count=40", tmp_path / "trace"
    assert srdlab("pair", "--trace", path, "--fault", fault, "--", "srdlab-transfer").returncode == 0
    events = reader.read(path).events
    naks = sum(event.status == 10 for event in events)
    note, row = (row.label for row in ladder.rows(events) if "rnr" in row.label)
    assert note.endswith("(and 39 others like it)")
    assert row.startswith(f"EAGER_TAGRTM x{naks}  qp 0>0  [RNR for ")
    assert sum("rnr" in row.label.lower() for row in ladder.rows(events, fold=False)) == 40 + naks > 50


def test_each_path_has_its_own_spell_across_other_traffic():
    reply, other = replace(SEND, node=0, to_node=1), replace(RETRIED, qp=1)
    assert labels(RETRIED, other, reply, FAILED, other, reply, RETRIED, other, reply) == [
        "send x3  qp 0>0  [RNR for 6.000 ms, 1 with status 10 (rnr)]",
        "send x3  qp 1>0  [RNR for 6.000 ms, will be sent again]",
        "send x3  24 B  qp 0>0",
    ]


def test_a_packet_that_gets_through_ends_the_spell():
    assert labels(*[RETRIED] * 3, SEND, RETRIED, FAILED) == [
        "send x3  qp 0>0  [RNR for 2.000 ms, will be sent again]",
        "send  8 B  qp 0>0",
        "send  8 B  qp 0>0  [RNR, will be sent again]",
        "send  8 B  qp 0>0  [status 10 (rnr)]",
    ]
