"""What the kernel says of a card outside the verbs: RDMA netlink, sysfs, and which Q_Keys it allows."""

import ctypes
import errno
import json
import shutil
import socket
import struct
from pathlib import Path

import pytest

from srdlab.verbs import Card, QueuePair
from support import fails_with

NETLINK_RDMA, NLDEV_GET, NLMSG_ERROR, REQUEST = 20, 5 << 10 | 1, 2, 1
CAP_NET_RAW, CAPABILITY_VERSION_3 = 13, 0x20080522


def rdma(lab, words, node=0):
    if not shutil.which("rdma"):
        pytest.skip("needs iproute2's rdma")
    return json.loads(lab.run(f"rdma -j {words}", node).output)


def test_the_rdma_tool_shows_the_cards_of_its_node(lab):
    lab.configure(nics=2)
    devices, names = rdma(lab, "dev", node=1), ["rdmap79s0", "rdmap80s0"]
    guids = lab.run(["cat", *(f"/sys/class/infiniband/{name}/node_guid" for name in names)], node=1).output.split()
    assert [(each["ifname"], each["node_guid"]) for each in devices] == list(zip(names, guids, strict=True))
    links = rdma(lab, "link show")
    assert [(each["ifname"], each["port"], each["state"], each["physical_state"]) for each in links] == [
        (name, 1, "ACTIVE", "LINK_UP") for name in names
    ]
    assert rdma(lab, "link show rdmap80s0/1") == links[1:]
    assert rdma(lab, "dev show rdmap80s0", node=1) == devices[1:]
    assert "copy-on-fork on" in lab.run("rdma system").output


def test_rdma_statistic_shows_the_ports_counters(lab):
    lab.pair("srdlab-transfer")
    (shown,) = rdma(lab, "statistic show")
    assert shown["rdma_read_bytes"] == lab.counters(0)["rdma_read_bytes"] > 0


@pytest.mark.inside
@pytest.mark.srdlab(nics=12, set={"device_id": 0xEFA4})
def test_libibverbs_finds_cards_by_driver_id_and_in_order():
    verbs, count = ctypes.CDLL("libibverbs.so.1"), ctypes.c_int()
    verbs.ibv_get_device_list.restype = ctypes.POINTER(ctypes.c_void_p)
    devices = verbs.ibv_get_device_list(ctypes.byref(count))[: count.value]
    assert [verbs.ibv_get_device_index(ctypes.c_void_p(each)) for each in devices] == list(range(12))


@pytest.mark.inside
def test_bad_requests_get_an_error():
    no_such_index, cut_short = struct.pack("HHI", 8, 1, 99), struct.pack("HH", 8, 1)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, NETLINK_RDMA) as netlink:
        netlink.settimeout(10)
        for kind, attributes, error in [
            (NLDEV_GET, b"", errno.EINVAL),
            (NLDEV_GET, no_such_index, errno.EINVAL),
            (NLDEV_GET, cut_short, errno.EINVAL),
            (NLDEV_GET + 1, b"", errno.EOPNOTSUPP),
        ]:
            netlink.send(struct.pack("IHHII", 16 + len(attributes), kind, REQUEST, 7, 0) + attributes)
            assert struct.unpack_from("4xH2xI4xi", netlink.recv(4096)) == (NLMSG_ERROR, 7, -error)


@pytest.mark.parametrize(("gbps", "rate"), [(200, "200 Gb/sec (4X HDR)"), (10, "25 Gb/sec (1X EDR)")])
def test_sysfs_has_the_kernels_texts(lab, gbps, rate):
    lab.configure(set={"link_gbps": gbps})
    files = "ports/1/rate", "node_desc", "ports/1/hw_counters/lifespan", "hw_counters/get_dma_mr_err"
    shown = lab.run(["cat", *(Path("/sys/class/infiniband/rdmap79s0", name) for name in files)]).output
    assert shown.splitlines() == [rate, "", "10", "0"]


@pytest.mark.inside
def test_a_privileged_qkey_needs_cap_net_raw():
    libc, header, sets = ctypes.CDLL(None), struct.pack("Ii", CAPABILITY_VERSION_3, 0), (ctypes.c_uint32 * 6)()
    qp, addressing = QueuePair(Card(), ready=False), {"pkey_index": 0, "port_num": 1}
    assert libc.capget(header, sets) == 0
    if sets[0] & 1 << CAP_NET_RAW:
        qp.modify("INIT", qkey=0x80000001, **addressing)
        assert qp.query("qkey") == 0x80000001
    sets[0] &= ~(1 << CAP_NET_RAW)
    assert libc.capset(header, sets) == 0
    with fails_with("EPERM"):
        qp.modify("INIT", qkey=0x80000002, **addressing)
