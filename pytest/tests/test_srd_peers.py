"""What the scenario groups read-nack, lnx-peer, peer-mr-desc and av-paths cannot show of srd."""

import re
import shutil

import pytest

from srdlab.libfabric.terms import FabricError
from srdlab.scenarios.protocols import let_arrive
from srdlab.scenarios.steps import check_delivery
from srdlab.scenarios.test_zcpy_fi_more import ZERO_COPY
from support import build

pytestmark = pytest.mark.srdlab(provider="srd")

MAX_DEPARTED = 32
by_shm = pytest.mark.srdlab(provider="srd", env={"FI_SRD_SEND_BY_SHM": 1})


def test_read_nack_is_logged_as_information(lab):
    lab.configure(env={"FI_LOG_LEVEL": "info", "FI_LOG_PROV": "srd"}, faults=["mr-exhausted:node=0,size=4M"])
    output = lab.pair("srdlab-transfer -p srd").output
    assert re.search(r"<info> .*sending READ_NACK", output)
    assert re.search(r"<info> .*going on with long CTS", output)
    assert not re.search(r":srd:.*<warn>", output)


def test_owner_lends_its_cq_counter_and_receive_queue(lab, tmp_path):
    steps = lab.run([build("peer_owner", tmp_path, "-lfabric")]).output.replace("\n", "; ").split("get ")[1:]
    assert steps == [
        "5 bytes from 77; free; received first from 77; count; ",
        "6 bytes from 77; queue; free; received second from 77; count; ",
        "8 bytes from 77; queue; ",
        "12 bytes from 77; free; Truncation error by 4; count error; ",
        "4 bytes from 77; queue; ",
    ]


def test_neighbour_without_shm_is_reached_through_the_card(lab):
    with_shm, without = lab.endpoint(0), lab.endpoint(0, tunables={"ENABLE_SHM_TRANSFER": 0})
    lab.connect(with_shm, without)
    check_delivery(lab, with_shm, without)
    check_delivery(lab, without, with_shm)
    assert (lab.packets["EAGER_MSGRTM"], with_shm.stats["shm.sent"]) == (2, 0)


@by_shm
def test_neighbour_that_was_not_inserted_is_heard(lab):
    sender, receiver = lab.endpoint(0), lab.endpoint(0)
    sender.insert(receiver)
    assert check_delivery(lab, sender, receiver).source is None
    assert receiver.stats["shm.received"] == 1


@pytest.mark.parametrize("warm", [True, False], ids=["known", "never-met"])
@by_shm
def test_dead_neighbour_fails_what_waits_for_it(lab, warm):
    sender, victim, other = (lab.endpoint(0, tunables={"PEER_PROBE_INTERVAL": 20}) for _ in range(3))
    lab.connect(sender, other)
    lab.connect(sender, victim, warm=warm)
    victim.kill()
    (failure,) = lab.wait(sender.send(victim, sender.buffer("1M")), check=False)
    assert failure.error
    assert sender.stats["probes"] >= 1
    assert lab.wait(sender.send(victim, sender.buffer(1)), check=False)[0].error
    check_delivery(lab, sender, other)
    check_delivery(lab, other, sender, 2**20)


@by_shm
def test_removed_neighbours_death_is_noticed_too(lab):
    sender, victim = (lab.endpoint(0, tunables={"PEER_PROBE_INTERVAL": 20}) for _ in range(2))
    lab.connect(sender, victim)
    sent = sender.send(victim, sender.buffer("1M"))
    sender.remove(victim)
    lab.until(lambda: sender.stats["probes"], "a probe")
    assert not sent.done
    victim.kill()
    assert lab.wait(sent, check=False)[0].error


@pytest.mark.parametrize("size", [100, 2**20])
@by_shm
def test_removed_neighbours_message_is_not_taken_for_its_successors(lab, size):
    receiver, first, second = (lab.endpoint(0) for _ in range(3))
    lab.connect(receiver, first)
    sent = first.send(receiver, message := first.buffer(size, fill="random"), tag=1)
    let_arrive(lab, first, receiver)
    index = receiver.address_of(first)
    receiver.remove(first)
    lab.connect(receiver, second)
    assert receiver.address_of(second) == index
    assert lab.wait(receiver.peek(1, source=second), check=False)[0].error == "ENOMSG"
    received, _ = lab.wait(receiver.recv(inbox := receiver.buffer(size), tag=1), sent)
    assert (inbox, received.source) == (message, None)
    receiver.insert(first)
    assert check_delivery(lab, first, receiver).source == receiver.address_of(first)
    assert receiver.counters["tx_pkts"] == 0


@by_shm
def test_after_many_neighbours_have_left_new_ones_avoid_shm(lab):
    host, friend, first_visitor = (lab.endpoint(0, tunables={"RX_SIZE": 16}) for _ in range(3))
    lab.connect(host, friend)
    for number in range(MAX_DEPARTED + 2):
        visitor = first_visitor.sibling()
        lab.connect(host, visitor, warm=False)
        check_delivery(lab, visitor, host)
        check_delivery(lab, host, visitor)
        assert (visitor.stats["shm.sent"], visitor.stats["shm.received"]) == (number < MAX_DEPARTED,) * 2
        visitor.close()
        host.remove(visitor)
    before = friend.stats["shm.received"]
    check_delivery(lab, host, friend)
    assert friend.stats["shm.received"] == before + 1


@by_shm
def test_endpoints_of_one_process_avoid_shm_and_may_close_at_any_time(lab):
    first = lab.endpoint(0)
    second = first.sibling()
    lab.connect(first, second)
    first.insert(first)
    check_delivery(lab, first, second)
    second.close()
    check_delivery(lab, first, first, 2**20)
    assert (first.stats["sent.EAGER_MSGRTM"], first.stats["shm.sent"]) == (3, 1)


def test_neighbours_stale_key_is_refused(lab):
    initiator, target = lab.endpoint(0), lab.endpoint(0)
    lab.connect(initiator, target)
    remote = target.buffer("64K").register()
    remote.deregister()
    assert lab.wait(initiator.write(target, initiator.buffer("64K", fill="random"), remote), check=False)[0].error
    assert remote.untouched


@by_shm
def test_closing_a_region_fails_the_message_that_shm_has(lab):
    sender, receiver = lab.endpoint(0), lab.endpoint(0)
    lab.connect(sender, receiver)
    sent = sender.send(receiver, message := sender.buffer("1M", register=True))
    message.deregister()
    assert lab.wait(sent, receiver.recv(receiver.buffer("1M")), check=False)[0].error == "ECANCELED"
    assert sender.stats["shm.sent"] == 3


def test_zero_copy_receive_cannot_be_cancelled(lab):
    receiver = lab.endpoint(0, **ZERO_COPY)
    with pytest.raises(FabricError, match="EOPNOTSUPP"):
        receiver.cancel(receiver.recv(receiver.buffer(8)))


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("valgrind"), reason="needs valgrind, to count instructions")
@pytest.mark.parametrize("fabric", ["srd", "srd-direct"])
def test_work_on_addresses_grows_as_their_number(lab, tmp_path, fabric):
    program = build("many_addresses", tmp_path, "-lfabric")
    counting = ["valgrind", "--tool=callgrind", "--toggle-collect=churn*", f"--callgrind-out-file={tmp_path}/counts"]
    instructions = []
    for count in (10_000, 100_000):
        output = lab.run([*counting, program, fabric, count], timeout=120).output
        assert "\n0 misplaced" in output
        instructions.append(int(re.search(r"Collected : (\d+)", output)[1]))
    assert 8 < instructions[1] / instructions[0] < 12
