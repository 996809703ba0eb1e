"""The srd provider against libfabric's man pages, where no scenario goes."""

import pytest

from srd_support import M
from srdlab.libfabric.terms import FabricError, Flag, Option
from srdlab.scenarios.steps import check_delivery, transfer
from support import build

pytestmark = pytest.mark.srdlab(provider="srd")
TOPICS = "threshold signal_wakes_all interrupts user_ids raw_keys cancel_needs_a_context refusals hints open_domains"


@pytest.fixture(scope="module")
def manual(tmp_path_factory):
    return build("manual", tmp_path_factory.mktemp("manual"), "-rdynamic", "-pthread", "-lfabric")


@pytest.mark.parametrize("topic", TOPICS.split())
def test_promise(lab, manual, topic):
    assert f"{topic} holds" in lab.run([manual, topic], timeout=30).output


def test_fetching_atomic_needs_leave_to_read(lab):
    initiator, target = lab.endpoints(2)
    secret = target.buffer(8, fill="random").register(Flag.REMOTE_WRITE)
    zero, result = initiator.buffer(8), initiator.buffer(8)
    lab.wait(initiator.atomic(target, "sum", "uint64", zero, secret, flags=Flag.DELIVERY_COMPLETE))
    for op, more in (("sum", {}), ("cswap", {"compare": zero})):
        fetched = initiator.atomic(target, op, "uint64", zero, secret, result=result, **more)
        assert lab.wait(fetched, check=False)[0].error == "EACCES"
    assert result.untouched
    assert len(target.take_eq_errors()) == 2


@pytest.mark.srdlab_needs("model")
def test_cuda_option_needs_cuda(lab):
    with pytest.raises(FabricError, match="EINVAL"):
        lab.endpoint(options={Option.CUDA_API_PERMITTED: 0})


@pytest.mark.srdlab_needs("accelerator", "rdma-read")
def test_variable_that_forbids_p2p(lab):
    sender, receiver = lab.endpoints(2, accelerator=True, env={"FI_HMEM_DISABLE_P2P": 1})
    message, inbox = sender.buffer(2 * M, fill="random", memory="cuda"), receiver.buffer(2 * M, memory="cuda")
    transfer(lab, sender, receiver, message, inbox)
    assert inbox == message
    assert (lab.packets["LONGCTS_MSGRTM"], receiver.counters["rdma_read_wrs"]) == (1, 0)


@pytest.mark.srdlab_needs("rdma-read")
@pytest.mark.parametrize("variable", ["MAX_COUNT=0", "MAX_SIZE=4096", "MONITOR=disabled"])
def test_variables_of_the_mr_cache(lab, variable):
    name, value = variable.split("=")
    sender, receiver = lab.endpoint(0, env={f"FI_MR_CACHE_{name}": value}), lab.endpoint(1)
    lab.connect(sender, receiver)
    check_delivery(lab, sender, receiver, 2 * M)
    assert (sender.stats["mr_cache.uncached"], sender.stats["mr_cache.regions"]) == (1, 0)
