"""What the stand-ins for CUDA's libraries say about devices, errors, contexts and memory."""

import ctypes
import struct
import uuid
from ctypes import byref, c_char_p, c_int, c_uint64

import pytest

from cuda_support import GRANULE, Driver
from srdlab.conform.cuda import Library

pytestmark = pytest.mark.srdlab(nics=2, accel=2)
inside = pytest.mark.inside
INVALID_VALUE, INVALID_DEVICE, INVALID_CONTEXT, INVALID_HANDLE, NOT_FOUND = 1, 101, 201, 400, 500
PCI_BUS, PCI_DOMAIN, WARP_SIZE, COMPUTE_MAJOR, COMPUTE_MINOR, DMA_BUF = 33, 50, 10, 75, 76, 124
RANGE_START, ACCESS_FLAGS, MAPPING_SIZE, MAPPING_BASE = 11, 16, 18, 19
READ_WRITE = 3


def test_driver_and_nvidia_smi_describe_the_same_devices(lab, child):
    def describe():
        cu, rows = Driver(), []
        for device in range(cu.get("cuDeviceGetCount")):
            name, bus_id, raw_uuid = (ctypes.create_string_buffer(size) for size in (64, 16, 16))
            assert cu.cuDeviceGetName(name, len(name), device) == 0
            assert cu.cuDeviceGetPCIBusId(bus_id, len(bus_id), device) == 0
            assert cu.cuDeviceGetUuid_v2(raw_uuid, device) == 0
            domain, bus = (cu.get("cuDeviceGetAttribute", which, device) for which in (PCI_DOMAIN, PCI_BUS))
            assert bus_id.value.decode() == f"{domain:04X}:{bus:02X}:00.0"
            identity = f"{name.value.decode()}, 0000{bus_id.value.decode()}, GPU-{uuid.UUID(bytes=raw_uuid.raw)}"
            rows.append(f"{identity}, {cu.get('cuDeviceTotalMem_v2', device) >> 20} MiB")
        return rows

    listed = lab.run("nvidia-smi --query-gpu=name,pci.bus_id,uuid,memory.total --format=csv,noheader").output
    assert child.call(lab, describe) == listed.splitlines()
    assert len(listed.splitlines()) == 2


@inside
def test_device_attributes_and_their_bounds():
    cu, short = Driver(), ctypes.create_string_buffer(b"x" * 8)
    wanted = {WARP_SIZE: 32, COMPUTE_MAJOR: 9, COMPUTE_MINOR: 0, DMA_BUF: 1, 0: -INVALID_VALUE, 999: -INVALID_VALUE}
    assert {which: cu.get("cuDeviceGetAttribute", which, 1) for which in wanted} == wanted
    assert cu.get("cuDeviceGetAttribute", WARP_SIZE, 2) == -INVALID_DEVICE
    assert [cu.get("cuDeviceCanAccessPeer", 0, peer) for peer in range(3)] == [0, 1, -INVALID_DEVICE]
    assert (cu.cuDeviceGetName(short, 4, 0), short.raw[:5]) == (0, b"srd\0x")
    assert (cu.cuDeviceGetName(short, 0, 0), cu.cuInit(1)) == (INVALID_VALUE, INVALID_VALUE)


@inside
def test_last_error_is_kept_until_it_is_taken():
    runtime = Library("libcudart.so.12")
    assert (runtime.cudaSetDevice(2), runtime.cudaSetDevice(1)) == (INVALID_DEVICE, 0)
    assert [runtime.cudaPeekAtLastError(), runtime.cudaGetLastError(), runtime.cudaGetLastError()] == [101, 101, 0]
    name, text = runtime.raw.cudaGetErrorName, runtime.raw.cudaGetErrorString
    name.restype = text.restype = c_char_p
    assert (name(INVALID_DEVICE), text(INVALID_DEVICE)) == (b"cudaErrorInvalidDevice", b"no such accelerator")
    assert name(12345) == text(12345) == b"unrecognized error code"


@inside
def test_calls_that_name_a_context_refuse_a_destroyed_one():
    cu = Driver()
    assert cu.get("cuCtxGetDevice_v2", 0) == -INVALID_CONTEXT
    first, second = (cu.get("cuCtxCreate_v2", 0, device) for device in (0, 1))
    assert [cu.get("cuCtxGetDevice_v2", context) for context in (first, second, 0)] == [0, 1, 1]
    assert (cu.cuCtxSetFlags(0x100), cu.cuCtxSynchronize_v2(first), cu.cuCtxDestroy_v2(first)) == (INVALID_VALUE, 0, 0)
    calls = cu.cuCtxSynchronize_v2, cu.cuCtxSetCurrent, cu.cuCtxPushCurrent_v2, cu.cuCtxDestroy_v2
    assert [call(first) for call in calls] == [INVALID_CONTEXT] * len(calls)
    assert cu.get("cuCtxGetCurrent") == second


@inside
def test_streams_events_and_the_capture_mode():
    cu = Driver(0)
    stream, event = cu.get("cuStreamCreate", 0), cu.get("cuEventCreate", 0)
    assert [cu.cuStreamWaitEvent(stream, each, 0) for each in (event, 0)] == [0, INVALID_HANDLE]
    assert [cu.cuEventDestroy_v2(each) for each in (event, 0)] == [0, INVALID_HANDLE]
    assert [cu.cuStreamDestroy_v2(each) for each in (stream, 0)] == [0, INVALID_HANDLE]
    mode = c_int(2)
    assert [cu.cuThreadExchangeStreamCaptureMode(byref(mode)) or mode.value for _ in range(2)] == [0, 2]


@inside
def test_allocations_count_against_their_own_device():
    cu = Driver(0)

    def used():
        available, total = c_uint64(), c_uint64()
        assert cu.cuMemGetInfo_v2(byref(available), byref(total)) == 0
        return total.value - available.value

    address, pinned = cu.get("cuMemAlloc_v2", GRANULE), cu.get("cuMemAllocHost_v2", GRANULE)
    assert used() == GRANULE
    assert cu.get("cuMemGetAddressRange_v2", 0, address + 5) == address
    assert cu.get("cuMemHostGetDevicePointer_v2", pinned + 5, 0) == pinned + 5
    assert cu.get("cuMemHostGetDevicePointer_v2", address, 0) == -INVALID_VALUE
    cu.use(1)
    assert used() == 0
    cu.use(0)
    assert (cu.cuMemFree_v2(address), used()) == (0, 0)
    assert cu.get("cuMemGetAddressRange_v2", 0, address) == -NOT_FOUND


@inside
def test_a_mapping_tells_its_extent_and_who_may_access_it():
    cu = Driver(0)
    start = cu.mappings(2, device=1)
    inner = start + GRANULE + 5
    wanted = {RANGE_START: start, MAPPING_BASE: start + GRANULE, MAPPING_SIZE: GRANULE, ACCESS_FLAGS: 0, 99: -1}
    assert {which: cu.get("cuPointerGetAttribute", which, inner) for which in wanted} == wanted
    access = [cu.get("cuMemGetAccess", struct.pack("2i", 1, device), inner) for device in range(3)]
    assert access == [0, READ_WRITE, -INVALID_DEVICE]
    cu.use(1)
    assert cu.get("cuPointerGetAttribute", ACCESS_FLAGS, inner) == READ_WRITE
