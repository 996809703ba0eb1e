"""Stock tools find the card, and its place in sysfs."""

import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from srdlab.util import installation
from support import ROOT, srdlab


def test_ibv_devinfo(lab):
    lab.configure(nics=2)
    output = lab.run("ibv_devinfo -v").output
    assert sorted(re.findall(r"hca_id:\s+(\S+)", output)) == ["rdmap79s0", "rdmap80s0"]
    for line in (r"vendor_part_id:\s+61346", r"state:\s+PORT_ACTIVE", r"max_mr:\s+262144", r"GID\[  0\]:\s+fe80:"):
        assert re.search(line, output)


def test_fi_info_lists_three_paths_and_the_pci_address(lab):
    output = lab.run("fi_info -p efa -v").output
    assert set(re.findall(r"name: (rdmap\S+|efa-direct|efa)\n", output)) >= {
        "rdmap79s0-rdm",
        "rdmap79s0-dgrm",
        "efa-direct",
        "efa",
    }
    assert "bus_id: 79" in output
    assert "driver: efa" in output


@pytest.mark.parametrize(
    ("line", "counter"),
    [
        ("ib_send_bw -c SRD -x 0 -F -s 4096 -n 1000", "recv_wrs"),
        ("ib_send_lat -c SRD -x 0 -F -n 1000", "recv_wrs"),
        ("ib_send_lat -c SRD -x 0 -F -n 1000 --events", "recv_wrs"),
        ("ib_send_bw -c UD -x 0 -F -s 1024 -n 500 -Q 1", "recv_wrs"),
        ("ib_read_bw -c SRD -x 0 -F -n 1000", "rdma_read_resp_bytes"),
        ("ib_write_bw -c SRD -x 0 -F -n 1000", "rdma_write_recv_bytes"),
        ("ibv_ud_pingpong -g 0 -e -c -s 1024", "recv_wrs"),
        ("fi_pingpong -p efa -e rdm -c -I 200", "recv_wrs"),
    ],
)
def test_benchmarks_run(lab, line, counter):
    lab.pair(line)
    assert lab.counters(0)[counter] >= 500
    assert lab.misuse == []


def test_tagged_pingpong_from_the_command_line():
    done = srdlab("pair", "--strict", "--", "fi_rdm_tagged_pingpong", "-p", "efa", "-v")
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.count("usec/xfer") == 2


def test_counters_in_sysfs_are_live(lab):
    lab.configure(nics=2)
    read = "cat /sys/class/infiniband/*/ports/*/hw_counters/rdma_read_bytes"
    assert lab.run(["sh", "-c", read]).output.split() == ["0", "0"]
    lab.pair("srdlab-transfer")
    for command in (
        ["sh", "-c", read],
        [
            "sh",
            "-c",
            "for c in /sys/class/infiniband/*; do cd $c/ports/1/hw_counters; read n <rdma_read_bytes; echo $n; done",
        ],
        [sys.executable, "-c", f"import glob; [print(open(path).read()) for path in glob.glob('{read[4:]}')]"],
    ):
        assert sorted(lab.run(command).output.split()) == ["0", "4194304"]
    assert lab.run(["sh", "-c", read], node=1).output.split() == ["0", "0"]


def test_sysfs_looks_like_the_real_one(lab):
    script = """
        realpath /sys/class/infiniband/rdmap79s0/device /sys/class/infiniband/rdmap79s0/device/driver
        ls /sys/bus/pci/devices/0efa:4f:00.0/infiniband
        cat /sys/devices/virtual/dmi/id/product_name /sys/module/efa/version
        test -c /dev/infiniband/uverbs0 && echo character device"""
    assert lab.run(["sh", "-ec", script]).output.splitlines() == [
        "/sys/devices/pci0efa:4f/0efa:4f:00.0",
        "/sys/bus/pci/drivers/efa",
        "rdmap79s0",
        "p5en.48xlarge",
        "3.1.0g",
        "character device",
    ]


def test_hwloc_finds_the_card(lab):
    if not shutil.which("lstopo-no-graphics"):
        pytest.skip("needs hwloc's lstopo-no-graphics")
    assert re.search(r'PCI 0efa:4f:00\.0.*\n\s+OpenFabrics "rdmap79s0"', lab.run("lstopo-no-graphics").output)


def test_listed_flags_build_a_program_on_the_stack(lab, tmp_path):
    flags = shlex.split(srdlab("list", "flags").stdout)
    source, program = ROOT / "pytest/tests/programs/many_addresses.c", tmp_path / "program"
    lab.run(["cc", "-D_GNU_SOURCE", source, "-o", program, *flags, "-lfabric"])
    (loaded,) = re.findall(r"libfabric\.so\.1 => (\S+)", lab.run(["ldd", program]).output)
    assert Path(loaded).parent.resolve() in [folder.resolve() for folder in installation.library_folders()]
