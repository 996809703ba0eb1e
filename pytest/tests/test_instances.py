"""--instance: nodes in the shape of a whole EC2 instance."""

import ctypes
import ctypes.util
import mmap
import os
import shutil
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

import pytest

from srdlab.targets.model import numa
from support import MPI_SETTINGS, mpi_command, srdlab

# Cards and accelerators behind each PCI switch, the switches, and the name of the first card, as on the real ones.
SHAPES = {"p5": (4, 1, 8, "rdmap79s0"), "p5en": (4, 2, 4, "rdmap85s0")}
needs_hwloc = pytest.mark.skipif(not shutil.which("hwloc-bind"), reason="needs hwloc's tools")
needs_two_cpus = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")
MPOL_F_NODE_AND_ADDR, MPOL_BIND = 3, 2


def accelerator_addresses():
    runtime, count, text = ctypes.CDLL("libcudart.so"), ctypes.c_int(), ctypes.create_string_buffer(16)
    assert runtime.cudaGetDeviceCount(ctypes.byref(count)) == 0
    return [runtime.cudaDeviceGetPCIBusId(text, 16, each) or text.value.decode().lower() for each in range(count.value)]


def seen_in_sysfs():
    def switch_and_numa_node(path):
        return Path(os.path.realpath(path)).parents[1].name, (path / "numa_node").read_text()

    names = sorted(os.listdir("/sys/class/infiniband"), key=lambda name: (len(name), name))
    cards = [switch_and_numa_node(Path("/sys/class/infiniband", name, "device")) for name in names]
    accelerators = [switch_and_numa_node(Path("/sys/bus/pci/devices", each)) for each in accelerator_addresses()]
    return names[0], Path("/sys/class/dmi/id/product_name").read_text(), Counter(cards), Counter(accelerators)


@pytest.mark.parametrize("instance", SHAPES)
def test_sysfs_and_cuda_agree_on_what_shares_a_switch(lab, child, instance):
    cards_each, accelerators_each, switches, first_card = SHAPES[instance]
    lab.configure(instance=instance, nodes=1)
    first, product, cards, accelerators = child.call(lab, seen_in_sysfs)
    assert (first, product) == (first_card, f"{instance}.48xlarge\n")
    assert list(cards.values()) == [cards_each] * switches
    assert accelerators == dict.fromkeys(cards, accelerators_each)
    assert Counter(numa_node for _, numa_node in cards) == {"0\n": switches // 2, "1\n": switches // 2}


@needs_hwloc
def test_hwloc_sees_two_packages_with_half_of_the_devices_each(lab, tmp_path):
    lab.configure(instance="P5en.48xlarge", nodes=1)
    # A file, since hwloc's plugins may print warnings.
    lab.run(["lstopo-no-graphics", tmp_path / "machine.xml"])
    machine = ElementTree.parse(tmp_path / "machine.xml").getroot()
    packages = machine.findall(".//object[@type='Package']")
    devices = [[each.get("pci_type")[:16] for each in one.findall(".//object[@type='PCIDev']")] for one in packages]
    assert [Counter(each) for each in devices] == [{"0200 [1d0f:efa2]": 8, "0302 [10de:2335]": 4}] * 2
    assert [len(each.findall(".//object[@type='NUMANode']")) for each in packages] == [1, 1]


def test_cpus_are_listed_as_the_kernel_does():
    assert (numa.as_list([0, 1, 2, 4, 33, 34]), numa.as_mask([0, 33])) == ("0-2,4,33-34", "00000002,00000001")


def nodes_in(bitmask):
    """libnuma's struct bitmask is a size, and a pointer to words."""
    return ctypes.c_ulong.from_address(ctypes.c_void_p.from_address(bitmask + 8).value).value


def libnuma():
    library = ctypes.CDLL("libnuma.so.1")
    library.numa_alloc_onnode.restype = ctypes.c_void_p
    library.numa_get_mems_allowed.restype = library.numa_get_membind.restype = ctypes.c_void_p
    return library


@pytest.fixture
def _memory_policies():
    if not ctypes.util.find_library("numa") or libnuma().get_mempolicy(None, None, 0, None, 0):
        pytest.skip("needs libnuma, and get_mempolicy(), which containers forbid")


def node_of(address):
    node = ctypes.c_int(-1)
    assert libnuma().get_mempolicy(ctypes.byref(node), None, 0, ctypes.c_void_p(address), MPOL_F_NODE_AND_ADDR) == 0
    return node.value


def node_of_a_new_page():
    page = ctypes.c_char.from_buffer(mmap.mmap(-1, 1))
    return node_of(ctypes.addressof(page))


def seen_by_libnuma():
    library, cpus, node = libnuma(), os.sched_getaffinity(0), ctypes.c_int()
    allowed = library.numa_get_mems_allowed(), ctypes.c_void_p.in_dll(library, "numa_all_nodes_ptr").value
    assert (library.numa_max_node(), [nodes_in(mask) for mask in allowed]) == (1, [0b11, 0b11])
    assert [node_of(library.numa_alloc_onnode(mmap.PAGESIZE, each)) for each in (1, 0)] == [1, 0]
    assert library.set_mempolicy(MPOL_BIND, ctypes.byref(ctypes.c_ulong(0b100)), 64) == -1
    nodes = {cpu: library.numa_node_of_cpu(cpu) for cpu in cpus}
    for cpu in cpus:
        os.sched_setaffinity(0, [cpu])
        assert ctypes.CDLL(None).getcpu(None, ctypes.byref(node)) == 0
        assert node.value == node_of_a_new_page() == nodes[cpu]
        assert Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/physical_package_id").read_text() == f"{nodes[cpu]}\n"
    return nodes, [library.numa_distance(1, other) for other in (0, 1)]


@needs_hwloc
@needs_two_cpus
@pytest.mark.usefixtures("_memory_policies")
@pytest.mark.srdlab(instance="p5en", nodes=1)
def test_sysfs_libnuma_and_hwloc_agree_on_numa_nodes(lab, child, tmp_path):
    node_by_cpu, distances = child.call(lab, seen_by_libnuma)
    lab.run(["lstopo-no-graphics", tmp_path / "machine.xml"])
    machine = ElementTree.parse(tmp_path / "machine.xml").getroot()
    by_hwloc = {
        int(cpu.get("os_index")): int(package.find(".//object[@type='NUMANode']").get("os_index"))
        for package in machine.findall(".//object[@type='Package']")
        for cpu in package.findall(".//object[@type='PU']")
    }
    assert (node_by_cpu, set(node_by_cpu.values())) == (by_hwloc, {0, 1})
    assert distances == [int(each) for each in machine.find(".//u64values").text.split()[2:]] == [21, 10]
    near_card, on_node = "/sys/class/infiniband/rdmap163s0/device/local_cpulist", "/sys/bus/node/devices/node1/cpulist"
    lab.run(["cmp", near_card, on_node])

    def is_bound():
        assert {node_by_cpu[cpu] for cpu in os.sched_getaffinity(0)} == {0}
        assert (nodes_in(libnuma().numa_get_membind()), node_of_a_new_page()) == (0b10, 1)

    lab.run(["hwloc-bind", "--cpubind", "node:0", "--strict", "--membind", "node:1", "--", *child.command(is_bound)])


def test_without_an_instance_the_hosts_numa_nodes_show(lab):
    listing = ["ls", "/sys/devices/system/cpu/cpu0/"]
    assert sorted(lab.run(listing).output.split()) == sorted(os.listdir(listing[1]))


@needs_two_cpus
@pytest.mark.slow
@pytest.mark.versions
@pytest.mark.parametrize(("mpi", "binding"), [("mpich", "-bind-to numa"), ("openmpi", "--map-by numa --bind-to numa")])
def test_mpi_launchers_bind_ranks_to_its_numa_nodes(lab, tmp_path, mpi, binding):
    launcher, *_, program = mpi_command(mpi, "allreduce", tmp_path)
    lab.configure(instance="p5en", libfabric=launcher.parents[1], env=MPI_SETTINGS[mpi] | {"FI_PROVIDER": "efa"})
    lab.configure(ranks_per_node=2)
    rank = ["sh", "-c", f"grep Cpus_allowed_list /proc/self/status && exec {program}"]
    output = lab.run([launcher, *binding.split(), "-n", 4, *rank], timeout=120).output
    bound = [line.split()[-1] for line in output.splitlines() if "Cpus_allowed_list" in line]
    expected = [numa.as_list(sorted(set(cpus) & os.sched_getaffinity(0))) for cpus in numa.cpus_by_node()]
    assert sorted(bound) == sorted(expected * 2)
    assert lab.counters(0)["tx_bytes"] > 0


def test_the_last_card_carries_traffic_and_shows_it_in_sysfs(lab):
    lab.configure(instance="p5en")
    lab.pair("fi_rdm_pingpong -p efa -f efa -d rdmap163s0-rdm -I 3 -S 64")
    assert [bool(lab.counters(1, nic)["tx_bytes"]) for nic in range(16)] == [False] * 15 + [True]
    shown = lab.run("cat /sys/class/infiniband/rdmap163s0/ports/1/hw_counters/tx_bytes", node=1).output
    assert int(shown) == lab.counters(1, 15)["tx_bytes"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--instance p5e", "unknown instance 'p5e'; did you mean 'p5en'?"),
        ("--instance p5en --nics 2", "--instance p5en means --nics 16"),
        ("--instance p5 --nodes 33", "33 nodes of 32 cards are more than 1024 cards"),
    ],
)
def test_what_does_not_go_with_it_is_refused(words, message):
    done = srdlab("run", *words.split(), "--", "true")
    assert done.returncode == 2
    assert message in done.stderr
