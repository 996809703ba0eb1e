"""Selecting nodes: ranges in `node` and `to`, and create_ah by its target."""

import errno
import json
import socket

import pytest

from srdlab.spec import faults
from srdlab.spec.faults import Fault
from srdlab.util.errors import UsageError
from srdlab.verbs import AddressHandle, Card, Peer, QueuePair

NODES = 4


@pytest.mark.parametrize(
    ("given", "nodes"),
    [
        (2, [2]),
        ("1..2", [1, 2]),
        (" 1 .. 2 ", [1, 2]),
        ("2..2", [2]),
        ("..1", [0, 1]),
        ("..0", [0]),
        ("2..", [2, 3]),
        (range(1, 3), [1, 2]),
    ],
)
def test_range(given, nodes):
    fault = Fault("rnr", to=given)
    fault.check_nodes(NODES)
    assert [node for node in range(NODES) if node in Fault(fault.spec).nodes("to")] == nodes
    assert fault.nodes("node") is None


@pytest.mark.parametrize(
    ("spec", "keys", "message"),
    [
        ("rnr:node=3..1", {}, "node: the range '3..1' is empty"),
        ("rnr:node=1-3", {}, "node: '1-3' is not a number or a range such as 2..5"),
        ("rnr:to=1+3", {}, "to: '1+3' is not a number or a range such as 2..5"),
        ("rnr:node=1..2..3", {}, "is not a whole number"),
        ("rnr:node=", {}, "is not a whole number"),
        ("rnr:to=1..256", {}, "256 is out of range"),
        ("rnr:to=1..4", {}, "there is no node 4; they are 0 to 3"),
        ("rnr:node=4..", {}, "there is no node 4; they are 0 to 3"),
        ("rnr", {"node": range(0, 4, 2)}, "is empty or has gaps"),
        ("rnr", {"node": [0, 2]}, "it takes one value or a range such as 2..5"),
        ("fail:verb=create_qp,to=1", {}, "'to' needs verb=create_ah"),
    ],
)
def test_mistake(spec, keys, message):
    with pytest.raises(UsageError) as raised:
        Fault(spec, **keys).check_nodes(NODES)
    assert message in str(raised.value)


def test_range_in_a_file(tmp_path):
    path = tmp_path / "faults.toml"
    path.write_text('[[fault]]\nkind = "partition"\nnode = "..1"\nto = "2..3"\n')
    assert [fault.spec for fault in faults.load(path, NODES)] == ["partition:node=..1,to=2..3"]
    with pytest.raises(UsageError, match=r"faults\.toml:4: .*there is no node 3"):
        faults.load(path, 3)


def gids_of(lab):
    return [socket.inet_pton(socket.AF_INET6, lab.card(node).gid) for node in range(lab.fabric.nodes)]


def ah_errors(gids):
    card, errors = Card(), []
    for gid in gids:
        try:
            AddressHandle(card, gid)
            errors.append(0)
        except OSError as error:
            errors.append(error.errno)
    return errors


@pytest.mark.srdlab(nodes=NODES)
def test_ranges_select_requests_and_commands(lab, child):
    def cut_off(gids):
        qp = QueuePair(Card(), rnr_retry=0)
        for gid in gids:
            qp.send(Peer(AddressHandle(qp.card, gid), qp.number), inline=b"x")
            yield qp.cq.wait()[0].status in (13, 15)

    gids = gids_of(lab)
    with lab.fault("partition", node="..1", to="2..", both=True, time="1ms"):
        rows = [child.call(lab, lambda: list(cut_off(gids)), node=node) for node in (1, 2)]
    assert rows == [[False, False, True, True], [True, True, False, False]]
    with lab.fault("fail", verb="create_ah", node=range(1, 3), to="0..1", errno="ENOMEM"):
        rows = [child.call(lab, ah_errors, gids, node=node) for node in (2, 3)]
    assert rows == [[errno.ENOMEM, errno.ENOMEM, 0, 0], [0] * NODES]


def test_tap_refuses_the_ah_of_one_peer(hosts, tmp_path):
    report = tmp_path / "report.json"
    rules = "--fault", "fail:verb=create_ah,node=0,to=0", "--fault", "fail:verb=create_ah,node=..1,to=1"
    done = hosts.srdlab("pair", *rules, "--report", report, "--", "srdlab-transfer", "-p", "srd")
    assert done.returncode == 1, done.stderr
    assert [fault["fired"] for fault in json.loads(report.read_text())["faults"]] == [0, 1]
    assert hosts.model.fabric.faults() == []
