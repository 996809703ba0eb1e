"""What must hold in either image, as `containers/test` runs it."""

import os
import re
import socket
from pathlib import Path

import pytest

from srdlab.lab import Lab


def test_there_is_no_root_capability_or_network() -> None:
    assert os.geteuid() != 0
    assert re.search(r"^CapBnd:\s+0+$", Path("/proc/self/status").read_text(), re.MULTILINE)
    up = [name for _, name in socket.if_nameindex() if int(Path("/sys/class/net", name, "flags").read_text(), 16) & 1]
    assert up == ["lo"]


@pytest.mark.parametrize(
    ("program", "counter"), [("ib_read_bw", "rdma_read_resp_bytes"), ("ib_write_bw", "rdma_write_recv_bytes")]
)
def test_perftest_over_srd(lab: Lab, program: str, counter: str) -> None:
    lab.pair(f"{program} -c SRD -x 0 -F -s 65536 -n 1000")
    assert lab.counters(0)[counter] >= 1000 * 65536
    assert lab.misuse == []
