"""srd on CUDA's stand-ins: its use of contexts, dmabufs and SYNC_MEMOPS."""

import os

import pytest

import cuda_in_worker
from cuda_in_worker import Allocated, Mapped
from srd_support import IN_WORKER, K, M, case
from srdlab.lab.buffer import Allocation, Buffer
from srdlab.libfabric.terms import Flag, Option
from srdlab.util import installation

pytestmark = [pytest.mark.srdlab(provider="srd", accel=2), pytest.mark.srdlab_needs("model")]
both_paths = pytest.mark.parametrize("path", ["rdm", "direct"])
CONTEXTS = "none", "other-device", "own"


def open_pair(lab, path="rdm", **wishes):
    caps = Flag.MSG | Flag.RMA
    gpu, peer = lab.endpoints(2, path=path, caps=caps, accelerator=True, env=IN_WORKER, **wishes)
    lab.connect(gpu, peer)
    return gpu, peer


def on_device(endpoint, kind, size):
    handle = endpoint.worker.make(kind, endpoint.domain, size)
    address = endpoint.worker.call(getattr, handle, "address")
    return Buffer(Allocation(endpoint.worker, handle, address), 0, size).register()


@both_paths
def test_the_card_reaches_a_range_across_two_mappings(lab, path):
    gpu, peer = open_pair(lab, path)
    size = 2 * M + 200  # starts and ends inside pages
    source, copy = peer.buffer(size, fill="random", register=True), peer.buffer(size, register=True)
    for context in CONTEXTS:
        with case(context):
            bound = gpu.worker.call(cuda_in_worker.bind, context)
            memory = on_device(gpu, Mapped, size)
            assert gpu.worker.call(cuda_in_worker.current) == bound
            lab.reset_counts()
            lab.wait(peer.write(gpu, source, memory))
            lab.wait(peer.read(gpu, copy, memory))
            assert (peer.counters["rdma_write_bytes"], peer.counters["rdma_read_bytes"]) == (size, size)
            assert memory == copy == source


def test_copies_through_the_host_work_in_any_context(lab):
    lab.fault("no-p2p", node=0)
    gpu, peer = open_pair(lab)
    for kind in (Mapped, Allocated):
        memory = on_device(gpu, kind, 40 * K)
        for context in CONTEXTS:
            with case(f"{kind.__name__}, {context}"):
                bound = gpu.worker.call(cuda_in_worker.bind, context)
                message, echo = peer.buffer(40 * K, fill="random"), peer.buffer(40 * K)
                lab.wait(gpu.recv(memory), peer.send(gpu, message))
                lab.wait(peer.recv(echo), gpu.send(peer, memory))
                assert echo == message
                assert gpu.worker.call(cuda_in_worker.current) == bound


@both_paths
@pytest.mark.parametrize("kind", [Allocated, Mapped])
def test_a_programs_copy_has_landed_when_the_card_reads_it(lab, path, kind):
    gpu, peer = open_pair(lab, path)
    memory, copy = on_device(gpu, kind, 64), peer.buffer(64, register=True)
    assert gpu.worker.call(cuda_in_worker.copies_wait, memory.address)
    memory.write(content := os.urandom(64))
    lab.wait(peer.read(gpu, copy, memory))
    assert copy == content


def test_srds_own_copy_has_landed_when_the_receive_completes(lab):
    gpu, peer = open_pair(lab)
    memory, copy = on_device(gpu, Mapped, 64), peer.buffer(64, register=True)
    gpu.worker.call(cuda_in_worker.bind, "own")  # made after the registration, and so without SYNC_MEMOPS
    for _ in range(5):
        message = peer.buffer(64, fill="random")
        lab.wait(gpu.recv(memory), peer.send(gpu, message))
        lab.wait(peer.read(gpu, copy, memory))
        assert copy == message
    assert peer.counters["rdma_read_bytes"] == 5 * 64


def test_nothing_is_set_where_cuda_calls_are_forbidden(lab):
    gpu, _ = open_pair(lab, "direct", options={Option.CUDA_API_PERMITTED: False})
    lab.allow("no-traffic")
    for kind in (Allocated, Mapped):
        assert not gpu.worker.call(cuda_in_worker.copies_wait, on_device(gpu, kind, 64).address)


@pytest.mark.parametrize("refused", ["reg_mr", "reg_dmabuf_mr"])
def test_a_dmabuf_comes_first_and_the_pointer_next(lab, refused):
    gpu, peer = open_pair(lab, "direct")
    source, fault = peer.buffer(64, fill="random"), lab.fault("fail", verb=refused, errno="ENOMEM", node=0)
    lab.allow("unfired-fault")
    memory = on_device(gpu, Allocated, 64)
    assert bool(fault.fired) == (refused == "reg_dmabuf_mr")
    lab.wait(peer.write(gpu, source, memory))
    assert memory == source


def test_hmem_needs_a_device_and_not_only_the_library(lab):
    lab.configure(accel=0)
    lab.allow("no-traffic")
    with_library = ["sh", "-c", f'LD_LIBRARY_PATH={installation.ACCEL_LIBRARIES}:$LD_LIBRARY_PATH "$@"', "sh"]
    assert lab.run([*with_library, "fi_info", "-p", "srd"]).status == 0
    assert "-61" in lab.run([*with_library, "fi_info", "-p", "srd", "-c", "FI_HMEM"], check=False).output
