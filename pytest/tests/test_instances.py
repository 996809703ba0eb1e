"""--instance: nodes in the shape of a whole EC2 instance."""

import ctypes
import os
import shutil
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

import pytest

from support import srdlab

# Cards and accelerators behind each PCI switch, the switches, and the name of the first card, as on the real ones.
SHAPES = {"p5": (4, 1, 8, "rdmap79s0"), "p5en": (4, 2, 4, "rdmap85s0")}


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


@pytest.mark.skipif(not shutil.which("lstopo-no-graphics"), reason="needs hwloc's lstopo-no-graphics")
def test_hwloc_sees_two_packages_with_half_of_the_devices_each(lab, tmp_path):
    lab.configure(instance="P5en.48xlarge", nodes=1)
    # A file, since hwloc's plugins may print warnings.
    lab.run(["lstopo-no-graphics", tmp_path / "machine.xml"])
    machine = ElementTree.parse(tmp_path / "machine.xml").getroot()
    packages = machine.findall(".//object[@type='Package']")
    devices = [[each.get("pci_type")[:16] for each in one.findall(".//object[@type='PCIDev']")] for one in packages]
    assert [Counter(each) for each in devices] == [{"0200 [1d0f:efa2]": 8, "0302 [10de:2335]": 4}] * 2
    assert [len(each.findall(".//object[@type='NUMANode']")) for each in packages] == [1, 1]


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
