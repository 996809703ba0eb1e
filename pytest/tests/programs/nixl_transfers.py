"""nixl_transfers.py server|client PORT DRAM|VRAM SIZE: NIXL's libfabric back end, between two whole instances.

Each side has a buffer on each accelerator, or on each NUMA node. The client writes all of the server's. The server
checks them and puts other bytes there, which the client reads and checks.
"""

import ctypes
import random
import sys
from multiprocessing.connection import Client, Listener

from nixl_cu12 import nixl_agent, nixl_agent_config

role, port, kind, size = sys.argv[1], int(sys.argv[2]), sys.argv[3], int(sys.argv[4])
cuda, numa = ctypes.CDLL("libcudart.so.12"), ctypes.CDLL("libnuma.so.1")
numa.numa_alloc_onnode.restype = ctypes.c_void_p
ANY_DIRECTION = 4


def allocate():
    """As NIXL's descriptors: the address, the size, and the accelerator's number."""
    if kind == "DRAM":
        return [(numa.numa_alloc_onnode(size, node), size, 0) for node in range(numa.numa_max_node() + 1)]
    count, address, buffers = ctypes.c_int(), ctypes.c_void_p(), []
    assert cuda.cudaGetDeviceCount(ctypes.byref(count)) == 0
    for device in range(count.value):
        assert cuda.cudaSetDevice(device) == cuda.cudaMalloc(ctypes.byref(address), ctypes.c_size_t(size)) == 0
        buffers.append((address.value, size, device))
    return buffers


def copy(to, source):
    assert cuda.cudaMemcpy(to, source, ctypes.c_size_t(size), ANY_DIRECTION) == 0
    assert cuda.cudaDeviceSynchronize() == 0


def payload(operation, index):
    return random.Random(f"{operation} {index}").randbytes(size)


def fill(operation):
    for index, (address, _, _) in enumerate(own):
        copy(ctypes.c_void_p(address), payload(operation, index))


def check(operation):
    content, wrong = ctypes.create_string_buffer(size), 0
    for index, (address, _, _) in enumerate(own):
        copy(content, ctypes.c_void_p(address))
        wrong += content.raw != payload(operation, index)
    return f"node {int(role == 'client')} checked {size * len(own)} bytes: {wrong} wrong"


def transfer(operation):
    """One request for each buffer, all under way at once. Each ends with a notification to the server."""
    requests = [
        agent.initialize_xfer(operation, *(agent.get_xfer_descs([each], kind) for each in ends), "server", b"done")
        for ends in zip(own, theirs, strict=True)
    ]
    states = [agent.transfer(request) for request in requests]
    while "PROC" in states:
        states = [agent.check_xfer_state(request) for request in requests]
    assert set(states) == {"DONE"}, states
    for request in requests:
        agent.release_xfer_handle(request)


def await_notifications():
    missing = len(own)
    while missing:
        missing -= len(agent.get_new_notifs().get("client", ()))


agent = nixl_agent(role, nixl_agent_config(enable_prog_thread=False, backends=["LIBFABRIC"]))
own = allocate()
registered = agent.register_memory([(*each, "") for each in own], kind)
peer = Listener(("127.0.0.1", port)).accept() if role == "server" else Client(("127.0.0.1", port))
peer.send((agent.get_agent_metadata(), own))
metadata, theirs = peer.recv()
agent.add_remote_agent(metadata)

if role == "server":
    await_notifications()
    verdict = check("WRITE")
    fill("READ")
    peer.send("filled")
    await_notifications()
else:
    fill("WRITE")
    transfer("WRITE")
    while not peer.poll():
        agent.get_new_notifs()  # makes progress, without which the notifications may not leave
    peer.recv()
    transfer("READ")
    verdict = check("READ")
peer.send("finished")
while not peer.poll():
    agent.get_new_notifs()
agent.deregister_memory(registered)
sys.stdout.write(f"{verdict}\n")
