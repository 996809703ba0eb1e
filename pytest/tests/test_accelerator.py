"""The model accelerator: through its stand-in libraries, and under a libfabric built for CUDA."""

import ctypes
import errno
import os
import signal
import struct
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from functools import partial

import pytest

from srdlab.verbs import MemoryRegion
from support import Link, fabric, fails_with

pytestmark = pytest.mark.srdlab(nics=2, accel=2)
inside = pytest.mark.inside
PAGE, SIZE = 1 << 16, 1 << 17
INVALID = 1
MEMORY_TYPE, BUFFER_ID, DEVICE_ORDINAL = 2, 7, 9
READ_WRITE_FOR_DEVICE_0 = struct.pack("3i", 1, 0, 3)


class DeviceBuffer:
    def __init__(self, content=bytes(SIZE)):
        self.runtime, self.driver = ctypes.CDLL("libcudart.so"), ctypes.CDLL("libcuda.so.1")
        self.pointer, self.size = c_uint64(), c_size_t(len(content))
        assert self.runtime.cudaMalloc(byref(self.pointer), self.size) == 0
        assert self.runtime.cudaMemcpy(self.pointer, content, self.size, 1) == 0
        assert self.runtime.cudaDeviceSynchronize() == 0
        self.address = self.pointer.value

    def __bytes__(self):
        copy = ctypes.create_string_buffer(self.size.value)
        assert self.driver.cuMemcpyDtoH_v2(copy, self.pointer, self.size) == 0
        return copy.raw

    def attribute(self, which, offset=0):
        value = c_uint64()
        return (
            None
            if self.driver.cuPointerGetAttribute(byref(value), which, c_uint64(self.address + offset))
            else value.value
        )

    def dmabuf(self, start=0):
        fd = c_int()
        assert (
            self.driver.cuMemGetHandleForAddressRange(
                byref(fd), c_uint64(self.address + start), c_size_t(SIZE - start), 1, c_uint64(0)
            )
            == 0
        )
        return fd.value

    def register(self, card, how):
        return MemoryRegion(card, self.address, SIZE, dmabuf=(self.dmabuf(), 0) if how == "dmabuf" else None)

    def free(self):
        return self.runtime.cudaFree(self.pointer)


@inside
def test_allocation_copy_and_attributes():
    first = DeviceBuffer(b"abc")
    assert (first.runtime.cudaSetDevice(2), first.runtime.cudaSetDevice(1)) == (101, 0)
    second = DeviceBuffer(b"xyz")
    assert [(each.attribute(MEMORY_TYPE, 1), each.attribute(DEVICE_ORDINAL)) for each in (first, second)] == [
        (2, 0),
        (2, 1),
    ]
    assert first.attribute(BUFFER_ID) != second.attribute(BUFFER_ID)
    assert first.runtime.cudaMemcpy(first.pointer, second.pointer, c_size_t(2), 3) == 0
    assert first.runtime.cudaMemcpy(first.pointer, b"long", c_size_t(4), 1) == 1
    assert bytes(first) == b"xyc"
    assert (first.free(), first.attribute(MEMORY_TYPE), first.free()) == (0, None, 1)


def test_sysfs_announces_p2p(lab):
    files = "/sys/class/infiniband/rdmap79s0/device/p2p /sys/module/efa_nv_peermem/version"
    assert lab.run(f"cat {files}").output.splitlines() == ["NVIDIA peermem", "1.1.1"]


def test_cpu_access_crashes(lab, child):
    assert lab.run(child.command(lambda: bytes(DeviceBuffer()) and Link.open())).status == 0
    touch = child.command(lambda: Link.open() and ctypes.string_at(DeviceBuffer().address, 1))
    assert lab.run(touch, check=False).status == 128 + signal.SIGSEGV


@inside
@pytest.mark.parametrize("how", ["pointer", "dmabuf"])
def test_card_reaches_it_by_p2p(how):
    link, payload = Link.open(), os.urandom(SIZE)
    here, there = DeviceBuffer(payload), DeviceBuffer()
    local, remote = here.register(link.sender.card, how), there.register(link.receiver.card, how)
    assert remote.interconnect_validity() == 0
    link.sender.write(link.peer, local.local, remote.remote)
    link.receiver.recv(remote.part(0, 8))
    link.sender.send(link.peer, local.part(100, 8))
    assert (link.statuses(2), len(link.receiver.cq.wait())) == ([0, 0], 1)
    assert bytes(there) == payload[100:108] + payload[8:]


@inside
def test_dmabuf_offsets_and_wrong_descriptors():
    link, payload = Link.open(), os.urandom(SIZE)
    there, copy = DeviceBuffer(payload), link.source(16)
    fd, card = there.dmabuf(start=65536), link.receiver.card
    mr = MemoryRegion(card, 0x5010, 16, dmabuf=(fd, 4096 + 0x10))
    link.sender.read(link.peer, copy.local, mr.remote)
    assert (link.statuses(), bytes(copy)) == ([0], payload[65536 + 4096 + 0x10 :][:16])
    for error, length, descriptor in [("EINVAL", SIZE, fd), ("EINVAL", 16, 1), ("EBADF", 16, 999)]:
        with fails_with(error):
            MemoryRegion(card, 0, length, dmabuf=(descriptor, 0))


@inside
@pytest.mark.parametrize(("how", "status"), [("pointer", 7), ("dmabuf", 0)])
def test_freeing_revokes_a_pointers_keys_and_a_dmabuf_pins(how, status):
    link, there = Link.open(), DeviceBuffer()
    mr = there.register(link.receiver.card, how)
    there.free()
    link.sender.read(link.peer, link.source(8).local, mr.remote)
    assert link.statuses() == [status]
    mr.deregister()


@inside
@pytest.mark.parametrize(("how", "error"), [("pointer", "EFAULT"), ("dmabuf", "EOPNOTSUPP")])
def test_no_p2p_takes_it_away_per_node(how, error):
    link, buffer, control = Link.open(), DeviceBuffer(), fabric()
    control.add_fault("no-p2p:node=1")
    buffer.register(link.sender.card, how)
    control.add_fault("no-p2p:node=0")
    with fails_with(error):
        buffer.register(link.sender.card, how)
    link.source(8)
    assert [fault.fired for fault in control.faults()] == [0, 1]


def call(library, name, *arguments):
    return getattr(library, name)(*(c_uint64(each) if isinstance(each, int) else each for each in arguments))


def driver():
    """Calls the driver, with device 0's primary context."""
    assert ctypes.CDLL("libcudart.so").cudaSetDevice(0) == 0
    return partial(call, ctypes.CDLL("libcuda.so.1"))


@inside
def test_a_dmabuf_spans_adjacent_mappings():
    link, cuda, size = Link.open(), driver(), 2 << 20
    handle, start, fd = c_uint64(), c_uint64(), c_int()
    assert cuda("cuMemAddressReserve", byref(start), 3 * size, 0, 0, 0) == 0
    first, second = start.value, start.value + size
    for place in (first, second):
        assert cuda("cuMemCreate", byref(handle), size, struct.pack("4i16x", 1, 0, 1, 0), 0) == 0
        assert cuda("cuMemMap", place, size, 0, handle, 0) == 0
    assert cuda("cuMemSetAccess", first, 2 * size, READ_WRITE_FOR_DEVICE_0, 1) == 0
    assert (cuda("cuMemcpyHtoD_v2", second - 4, b"leftright", 9), cuda("cuCtxSynchronize")) == (0, 0)
    assert cuda("cuMemGetHandleForAddressRange", byref(fd), first, 3 * size, 1, 0) == INVALID
    assert cuda("cuMemGetHandleForAddressRange", byref(fd), first, 2 * size, 1, 0) == 0

    mr, copy = MemoryRegion(link.receiver.card, second - 4, 9, dmabuf=(fd.value, size - 4)), link.source(9)
    link.sender.read(link.peer, copy.local, mr.remote)
    assert (link.statuses(), bytes(copy)) == ([0], b"leftright")
    with pytest.raises(OSError, match="Invalid argument"):
        MemoryRegion(link.receiver.card, first, 2 * size + 4096, dmabuf=(fd.value, 0))


@inside
def test_virtual_memory_lives_until_its_last_mapping_and_handle_go():
    link, cuda, size = Link.open(), driver(), 2 << 20
    handle, start, retained = c_uint64(), c_uint64(), c_uint64()
    on_device_1, read_back = struct.pack("4i16x", 1, 0, 1, 1), ctypes.create_string_buffer(32)
    descriptors = len(os.listdir("/proc/self/fd"))
    assert cuda("cuMemCreate", byref(handle), 4096, on_device_1, 0) == INVALID
    assert cuda("cuMemCreate", byref(handle), size, on_device_1, 0) == 0
    assert cuda("cuMemAddressReserve", byref(start), 2 * size, 0, 0, 0) == 0
    first, second = start.value, start.value + size
    places = first, second, second, second + size
    assert [cuda("cuMemMap", place, size, 0, handle, 0) for place in places] == [0, 0, INVALID, INVALID]
    assert (cuda("cuMemSetAccess", first, 2 * size, READ_WRITE_FOR_DEVICE_0, 1), cuda("cuMemRelease", handle)) == (0, 0)

    mr, copy = MemoryRegion(link.receiver.card, second, 5), link.source(5)
    assert (cuda("cuMemcpyHtoD_v2", first, b"twins", 5), cuda("cuCtxSynchronize")) == (0, 0)
    link.sender.read(link.peer, copy.local, mr.remote)
    assert (link.statuses(), bytes(copy)) == ([0], b"twins")
    assert cuda("cuMemRetainAllocationHandle", byref(retained), second + 1) == 0
    assert (cuda("cuMemGetAllocationPropertiesFromHandle", read_back, retained), read_back.raw) == (0, on_device_1)

    assert (cuda("cuMemFree_v2", first), cuda("cuMemAddressFree", first, 2 * size)) == (INVALID, INVALID)
    assert [cuda("cuMemUnmap", first, 2 * size) for _ in range(2)] == [0, INVALID]
    link.sender.read(link.peer, copy.local, mr.remote)
    assert link.statuses() == [7]
    assert [cuda("cuMemRelease", retained) for _ in range(2)] == [0, INVALID]
    assert cuda("cuMemAddressFree", first, 2 * size) == 0
    assert len(os.listdir("/proc/self/fd")) == descriptors


@inside
def test_gdrcopy_opens_a_window_for_the_cpu():
    gdr, pin, window = partial(call, ctypes.CDLL("libgdrapi.so")), c_uint64(), c_void_p()
    buffer, info = DeviceBuffer(bytes(PAGE) + b"from the device"), ctypes.create_string_buffer(48)
    library = gdr("gdr_open")
    assert gdr("gdr_pin_buffer_v2", library, ctypes.addressof(info), 8, 0, byref(pin)) == errno.EINVAL
    assert gdr("gdr_pin_buffer", library, buffer.address + PAGE + 5, 10, 0, 0, byref(pin)) == 0
    assert gdr("gdr_copy_to_mapping", pin, info, b"early", 5) == errno.EINVAL
    assert (gdr("gdr_map", library, pin, byref(window), PAGE), gdr("gdr_get_info_v2", library, pin, info)) == (0, 0)
    assert struct.unpack_from("QQI", info) == (buffer.address + PAGE, PAGE, PAGE)
    assert gdr("gdr_copy_to_mapping", pin, window, b"into", 4) == 0
    assert bytes(buffer)[PAGE:] == b"into the device"
    assert (buffer.free(), ctypes.string_at(window, 15)) == (0, b"into the device")
    assert (gdr("gdr_unmap", library, pin, window, PAGE), gdr("gdr_unpin_buffer", library, pin)) == (0, 0)


def cuda_pair(lab, line, **options):
    lab.configure(nics=1, accel=1, **options)
    program, arguments = line.split(" ", 1)
    return lab.pair(f"{program} -p efa -D cuda -v {arguments}", timeout=150)


@pytest.mark.slow
@pytest.mark.parametrize("faults", [[], ["no-p2p:node=0"]], ids=["p2p", "no-p2p"])
def test_upstream_reads_into_it_or_else_nacks(lab, faults):
    cuda_pair(lab, "fi_rdm_tagged_bw -f efa -I 1 -w 0 -S 4194304", faults=faults)
    assert lab.packets["READ_NACK"] == len(faults)
    assert (lab.counters(1)["rdma_read_resp_bytes"] > 2**21) == (not faults)
    assert all(fault.fired for fault in lab.fabric.faults())


@pytest.mark.slow
@pytest.mark.parametrize(
    "line",
    [
        "fi_rdm_pingpong -f efa -I 5 -S all",
        "fi_rdm_pingpong -f efa -I 5 -R",
        "fi_rdm_pingpong -f efa-direct -I 5 -S r:1,1024,8192",
        "fi_rma_bw -e rdm -f efa -o read -I 5",
        "fi_rma_bw -e rdm -f efa -o writedata -I 5 -R",
        "fi_rdm_atomic -f efa -I 5",
    ],
)
def test_fabtests_on_cuda_memory(lab, line):
    cuda_pair(lab, line)
    assert lab.counters(0)["rx_bytes"] > 0
    assert lab.misuse == []


@pytest.mark.slow
def test_shm_shares_it_by_ipc_handle(lab):
    cuda_pair(lab, "fi_rdm_pingpong -f efa -I 5 -S 1048576", nodes=1)
    assert lab.counters(0)["rx_bytes"] < 2**20
