"""How the end of an operation is reported: counters and selective completion. Also the endpoint options."""

import pytest

from srdlab.libfabric.terms import FabricError, Flag, Option
from srdlab.scenarios.protocols import EAGER, each_protocol
from srdlab.scenarios.steps import slices, transfer


@each_protocol
def test_counters_count_each_message_once(lab, protocol):
    sender, receiver = lab.endpoints(2, counted=True, tunables=protocol.tunables)
    message, inbox = protocol.message(sender), receiver.buffer(protocol.typical_size)
    transfer(lab, sender, receiver, message, inbox)
    assert inbox == message
    assert {kind: tally for kind, tally in sender.tallies.items() if any(tally)} == {"send": (1, 0)}
    assert {kind: tally for kind, tally in receiver.tallies.items() if any(tally)} == {"recv": (1, 0)}
    protocol.check(lab, receiver, len(message))


def test_counters_tell_reads_from_writes(lab):
    initiator, target = lab.endpoints(2, counted=True, tunables={"USE_DEVICE_RDMA": 0})
    local, remote = initiator.buffer(64, fill="random"), target.buffer(64).register()
    for _ in range(2):
        lab.wait(initiator.write(target, local, remote, flags=Flag.DELIVERY_COMPLETE))
    lab.wait(initiator.read(target, copy := initiator.buffer(64), remote))
    assert copy == local
    assert {kind: tally for kind, tally in initiator.tallies.items() if any(tally)} == {"write": (2, 0), "read": (1, 0)}
    assert lab.packets == {"DC_EAGER_RTW": 2, "RECEIPT": 2, "SHORT_RTR": 1, "READRSP": 1}


def test_selective_completion_reports_only_what_asks_for_it(lab):
    sender, receiver = lab.endpoints(2, selective=True, counted=True)
    messages, inboxes = slices(sender.buffer(16, fill="random"), 8), slices(receiver.buffer(16), 8)
    silent = receiver.recv(inboxes[0]), sender.send(receiver, messages[0])
    lab.wait(
        receiver.recv(inboxes[1], flags=Flag.COMPLETION), sender.send(receiver, messages[1], flags=Flag.COMPLETION)
    )
    lab.until(lambda: sender.tallies["send"] == receiver.tallies["recv"] == (2, 0), "both counters to reach 2")
    assert inboxes == messages
    assert [each.done for each in silent] == [False, False]
    assert lab.packets == {EAGER.request(): 2}


@pytest.mark.srdlab(allow="no-traffic")
@pytest.mark.parametrize("use_rdma", [0, 1])
def test_options_say_what_is_emulated(lab, use_rdma):
    if use_rdma:
        lab.require("rdma-read")
    endpoint, card = lab.endpoint(options={Option.EFA_USE_DEVICE_RDMA: use_rdma}), lab.card()
    assert endpoint.get_option(Option.EFA_EMULATED_READ) == (not use_rdma)
    assert endpoint.get_option(Option.EFA_EMULATED_WRITE) == (not (use_rdma and card.rdma_write))
    assert endpoint.get_option(Option.EFA_EMULATED_ATOMICS)


@pytest.mark.srdlab(allow="no-traffic")
def test_options_keep_their_values_and_their_limits(lab):
    settings = {Option.MIN_MULTI_RECV: 777, Option.MAX_MSG_SIZE: 5000, Option.INJECT_MSG_SIZE: 16}
    endpoint = lab.endpoint(options={**settings, Option.EFA_RNR_RETRY: 5})
    assert {option: endpoint.get_option(option) for option in settings} == settings
    assert endpoint.get_option(Option.EFA_RNR_RETRY) == 5
    with pytest.raises(FabricError, match="EINVAL"):
        endpoint.set_option(Option.INJECT_TAGGED_SIZE, endpoint.granted.inject_size + 1)
    with pytest.raises(FabricError):
        endpoint.set_option(Option.EFA_RNR_RETRY, 1)  # the QP exists by now
