"""The stand-ins for CUDA's libraries and for nvidia-smi, against what CUDA's headers say."""

import ctypes
import re
import subprocess
import sys
from pathlib import Path

import pytest

from cuda_support import Driver
from srdlab.conform.cuda import CONTEXT_SYNC_MEMOPS, Library
from srdlab.util import installation
from srdlab.verbs import MemoryRegion
from support import ROOT, TESTS, Link, build, eventually

pytestmark = pytest.mark.srdlab(nics=2, accel=2)
inside = pytest.mark.inside
SIZE, INVALID_VALUE = 4096, 1


def test_answers_are_those_of_cudas_headers(lab):
    answers = lab.run([sys.executable, "-m", "srdlab.conform.cuda"]).output
    assert answers.splitlines() == (TESTS / "data/cuda-answers.txt").read_text().splitlines()


class Watched:
    """Accelerator memory, and what the card finds in its first byte."""

    def __init__(self):
        self.cu, self.link = Driver(0), Link.open()
        self.address, self.other = (self.cu.get("cuMemAlloc_v2", SIZE) for _ in range(2))
        self.pinned, self.stream = self.cu.get("cuMemAllocHost_v2", SIZE), self.cu.get("cuStreamCreate", 0)
        self._mr, self._copy = MemoryRegion(self.link.receiver.card, self.address, 1), self.link.source(1)
        self.value = 0

    def write(self, how):
        """Puts a new value there."""
        cu, self.value = self.cu, self.value % 255 + 1
        ctypes.memset(self.pinned, self.value, 1)
        assert cu.cuMemcpyHtoD_v2(self.other, self.pinned, 1) == 0
        pageable = ctypes.create_string_buffer(bytes([self.value]))
        calls = {
            "pageable": lambda: cu.cuMemcpyHtoD_v2(self.address, pageable, 1),
            "pinned": lambda: cu.cuMemcpyHtoD_v2(self.address, self.pinned, 1),
            "device": lambda: cu.cuMemcpyDtoD_v2(self.address, self.other, 1),
            "memset": lambda: cu.cuMemsetD8_v2(self.address, self.value, 1),
            "async": lambda: cu.cuMemcpyAsync(self.address, self.pinned, 1, self.stream),
        }
        assert calls[how]() == 0
        pageable[0] = 0

    def has_landed(self):
        self.link.sender.read(self.link.peer, self._copy.local, self._mr.remote)
        assert self.link.statuses() == [0]
        return bytes(self._copy)[0] == self.value

    def lands_at_once(self, how):
        self.write(how)
        return self.has_landed()

    def expect_late(self, how):
        """On a busy machine the card may lose one race, but not all."""
        eventually(lambda: not self.lands_at_once(how))


@inside
def test_a_copy_lands_late_until_something_waits_for_it():
    memory = Watched()
    cu, event = memory.cu, memory.cu.get("cuEventCreate", 0)
    for how, wait in [
        ("pageable", cu.cuCtxSynchronize),
        ("device", lambda: cu.cuStreamSynchronize(0)),
        ("async", lambda: cu.cuStreamQuery(memory.stream)),
        ("async", lambda: cu.cuEventRecord(event, memory.stream) or cu.cuEventSynchronize(event)),
        ("memset", lambda: cu.read(memory.address, 1)),
        ("pageable", lambda: eventually(memory.has_landed)),
        ("pageable", lambda: cu.set_sync_memops(memory.address)),
    ]:
        assert memory.lands_at_once("pinned")
        memory.expect_late(how)
        wait()
        assert memory.has_landed(), how


@inside
@pytest.mark.parametrize("where", ["pointer", "context"])
def test_sync_memops_makes_only_synchronous_calls_wait(where):
    memory = Watched()
    if where == "pointer":
        memory.cu.set_sync_memops(memory.address)
    else:
        assert memory.cu.cuCtxSetFlags(CONTEXT_SYNC_MEMOPS) == 0
    assert all(memory.lands_at_once(how) for how in ("pageable", "device", "memset"))
    memory.expect_late("async")


@inside
def test_a_mapping_is_for_the_devices_that_were_given_access():
    cu = Driver(0)
    address = cu.mappings(1, device=1)
    assert cu.cuMemcpyHtoD_v2(address, b"x", 1) == INVALID_VALUE
    cu.use(1)
    assert (cu.cuMemcpyHtoD_v2(address, b"x", 1), cu.read(address, 1)) == (0, b"x")


@inside
def test_each_name_of_a_library_leads_to_the_one_driver():
    by_short_name = Library("libcuda.so")
    assert [Library(f"libcudart.so.{major}").get("cudaRuntimeGetVersion") for major in (12, 13)] == [12090, 13000]
    assert Library("libcudart.so.13").cudaSetDevice(1) == 0
    assert (by_short_name.get("cuCtxGetDevice"), Library("libcudart.so.12").get("cudaGetDevice")) == (1, 1)


def test_nvidia_smi_lists_and_queries(lab):
    listed = [lab.run("nvidia-smi -L", node).output for node in (0, 1)]
    line = r"GPU (\d): srdlab model accelerator \(UUID: (GPU-[-0-9a-f]{36})\)\n"
    indices, uuids = zip(*re.findall(line, "".join(listed)), strict=True)
    assert (indices, len(set(uuids))) == (("0", "1", "0", "1"), 4)
    assert lab.run("nvidia-smi --query-gpu=pci.bus_id --format=csv,noheader --id 1").output == "00000EFA:81:00.0\n"
    table = lab.run(f"nvidia-smi --query-gpu=index,memory.total --format=csv -i {uuids[0]}").output
    assert table == "index, memory.total [MiB]\n0, 81920 MiB\n"
    for words, status, message in [
        ("-L -i 2", 6, "No devices were found"),
        ("--query-gpu=power.draw --format=csv", 2, 'no field "power.draw"'),
        ("topo", 2, "takes only -L"),
    ]:
        refused = lab.run(f"nvidia-smi {words}", check=False)
        assert (refused.status, message in refused.output) == (status, True)


def headers(major):
    folder = ROOT / ".deps/cuda-headers/include" if major == 12 else Path("/usr/local/cuda/include")
    if not (folder / "cuda.h").exists() or f"#define CUDA_VERSION {major}" not in (folder / "cuda.h").read_text():
        pytest.skip(f"needs the headers of CUDA {major} in {folder}")
    return folder


@pytest.mark.slow
@pytest.mark.versions
@pytest.mark.parametrize("major", [12, 13])
def test_structs_and_numbers_are_those_of_cudas_headers(lab, tmp_path, major):
    libraries = f"-L{installation.ACCEL_LIBRARIES}", f"-l:libcudart.so.{major}", "-l:libnvidia-ml.so.1"
    flags = f"-I{headers(major)}", f"-I{headers(12)}", *libraries, "-Wl,--allow-shlib-undefined"
    lab.run([build("cuda_properties", tmp_path, *flags, stack=False)])


@pytest.mark.slow
@pytest.mark.versions
def test_each_call_appears_in_the_version_that_cudas_headers_give(lab, child):
    symbols = subprocess.check_output(
        ["nm", "-D", installation.ACCEL_LIBRARIES / "libcuda.so.1"], text=True, timeout=30
    )
    names, typedefs = set(re.findall(r" T (cu[A-Za-z0-9]+)", symbols)), (headers(12) / "cudaTypedefs.h").read_text()
    newest = {name: max(map(int, re.findall(rf"\*PFN_{name}_v(\d+)\)", typedefs))) for name in names}

    def changing_then():
        cu, found = Driver(), {}
        for name, version in newest.items():
            found[name] = [ctypes.c_void_p() for _ in range(3)]
            for entry, asked in zip(found[name], (version - 1, version, 12090), strict=True):
                assert cu.cuGetProcAddress_v2(name.encode(), ctypes.byref(entry), asked, 0, 0) == 0
        return {name for name, (before, then, now) in found.items() if before.value != then.value == now.value}

    assert len(names) > 70
    assert child.call(lab, changing_then) == names
