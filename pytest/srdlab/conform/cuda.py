"""Prints CUDA's answers to the calls that communication libraries make, to compare the model's stand-ins with a GPU.

It needs only Python, libcuda.so.1 and libcudart.so, so this file can be copied to another machine and run there.
No answer holds an address or a name, and none depends on timing.
"""

import ctypes
import os
import struct
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_int, c_uint64
from typing import Any

SIZE = 2 << 20
CONTEXT, MEMORY_TYPE, DEVICE_POINTER, HOST_POINTER, SYNC_MEMOPS, RANGE_SIZE = 1, 2, 3, 4, 6, 12
PLAIN_ATTRIBUTES = {
    "MEMORY_TYPE": MEMORY_TYPE,
    "SYNC_MEMOPS": SYNC_MEMOPS,
    "IS_MANAGED": 8,
    "DEVICE_ORDINAL": 9,
    "IS_LEGACY_CUDA_IPC_CAPABLE": 10,
    "RANGE_SIZE": RANGE_SIZE,
    "MAPPED": 13,
    "ALLOWED_HANDLE_TYPES": 14,
    "IS_GPU_DIRECT_RDMA_CAPABLE": 15,
    "MEMPOOL_HANDLE": 17,
}
CONTEXT_SYNC_MEMOPS, DMA_BUF_FD = 0x80, 1
PINNED_ON_DEVICE_0_FOR_RDMA = struct.pack("4i8xBB6x", 1, 0, 1, 0, 0, 1)
READ_WRITE_FOR_DEVICE_0 = struct.pack("3i", 1, 0, 3)


class Library:
    """Calls return CUDA's result. Integers are passed as 64 bits."""

    def __init__(self, name: str) -> None:
        self.raw = ctypes.CDLL(name)

    def __getattr__(self, name: str) -> Callable[..., int]:
        function = getattr(self.raw, name)
        return lambda *arguments: function(*(c_uint64(each) if isinstance(each, int) else each for each in arguments))

    def get(self, name: str, *arguments: Any) -> int:
        """What a call stores through its first parameter, or its result made negative."""
        value = c_uint64()
        return -getattr(self, name)(byref(value), *arguments) or value.value


def show(question: str, answer: object) -> None:
    print(f"{question}: {f'error {-answer}' if isinstance(answer, int) and answer < 0 else answer}", flush=True)


def show_result(question: str, result: int) -> None:
    show(question, -result or "success")


def in_new_thread(function: Callable[[], None]) -> None:
    with ThreadPoolExecutor(1) as pool:
        pool.submit(function).result()


def initialization(cu: Library) -> None:
    show("cuMemAlloc before cuInit", cu.get("cuMemAlloc_v2", SIZE))
    show("cuCtxGetCurrent before cuInit", cu.get("cuCtxGetCurrent"))
    if result := cu.cuInit(0):
        sys.exit(f"cuInit failed with error {result}")
    if not (child := os.fork()):
        os._exit(cu.cuInit(0))
    show_result("cuInit in a forked child", os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    for error in (201, 12345):
        name = ctypes.c_char_p()
        show(f"cuGetErrorName({error})", -cu.cuGetErrorName(error, byref(name)) or (name.value or b"").decode())


def look_ups(cu: Library) -> None:
    for name, version in [
        ("cuNoSuchCall", 12000),
        ("cuMemAlloc_v2", 12000),
        ("cuMemAlloc", 12000),
        ("cuCtxSetFlags", 12000),
        ("cuCtxSetFlags", 12010),
        ("cuCtxCreate", 3020),
        ("cuCtxCreate", 11040),
        ("cuCtxCreate", 12050),
        ("cuGetProcAddress", 11030),
        ("cuGetProcAddress", 12000),
        ("cuInit", 99000),
    ]:
        entry, status = ctypes.c_void_p(), c_int()
        result = cu.cuGetProcAddress_v2(name.encode(), byref(entry), version, 0, byref(status))
        symbols = [name + suffix for suffix in ("", "_v2", "_v3", "_v4") if hasattr(cu.raw, name + suffix)]
        found = {ctypes.cast(cu.raw[each], ctypes.c_void_p).value: each for each in symbols}
        symbol = found.get(entry.value, "an unexported function") if entry else "NULL"
        show(f"cuGetProcAddress {name} {version}", -result or f"{symbol}, status {status.value}")


def contexts(cu: Library) -> None:
    show("current context after cuInit", cu.get("cuCtxGetCurrent"))
    show("cuMemAlloc without a context", cu.get("cuMemAlloc_v2", SIZE))
    show("cuCtxPopCurrent without a context", cu.get("cuCtxPopCurrent_v2"))
    show_result("releasing a primary context that was not retained", cu.cuDevicePrimaryCtxRelease_v2(0))
    primary = cu.get("cuDevicePrimaryCtxRetain", 0)
    show("current context after retaining", cu.get("cuCtxGetCurrent"))
    cu.cuCtxSetCurrent(primary)
    own = cu.get("cuCtxCreate_v2", 0, 0)
    show("a new context is current", cu.get("cuCtxGetCurrent") == own)
    memory = cu.get("cuMemAlloc_v2", SIZE)
    show("memory belongs to the current context", cu.get("cuPointerGetAttribute", CONTEXT, memory) == own)

    def without_context() -> None:
        show("new thread: current context", cu.get("cuCtxGetCurrent"))
        show_result("new thread: copy", cu.cuMemcpyHtoD_v2(memory, b"x", 1))
        show("new thread: dmabuf", cu.get("cuMemGetHandleForAddressRange", memory, SIZE, DMA_BUF_FD, 0))
        show("new thread: MEMORY_TYPE", cu.get("cuPointerGetAttribute", MEMORY_TYPE, memory))
        show("new thread: DEVICE_POINTER", cu.get("cuPointerGetAttribute", DEVICE_POINTER, memory))
        show_result("new thread: setting SYNC_MEMOPS", cu.cuPointerSetAttribute(byref(c_int(1)), SYNC_MEMOPS, memory))
        cu.cuCtxPushCurrent_v2(own)
        show_result("new thread: copy after a push", cu.cuMemcpyHtoD_v2(memory, b"x", 1))
        show("new thread: pop returns that context", cu.get("cuCtxPopCurrent_v2") == own)

    in_new_thread(without_context)
    cu.cuCtxDestroy_v2(own)
    show("destroying a context uncovers the one below", cu.get("cuCtxGetCurrent") == primary)
    show("MEMORY_TYPE after its context is destroyed", cu.get("cuPointerGetAttribute", MEMORY_TYPE, memory))
    show_result("cuCtxSetFlags(SYNC_MEMOPS)", cu.cuCtxSetFlags(CONTEXT_SYNC_MEMOPS))
    show("the context has that flag", bool(cu.get("cuCtxGetFlags") & CONTEXT_SYNC_MEMOPS))
    cu.cuDevicePrimaryCtxRelease_v2(0)
    show("cuMemAlloc after the last release of the primary context", cu.get("cuMemAlloc_v2", SIZE))
    cu.cuCtxSetCurrent(0)
    show("current context after cuCtxSetCurrent(NULL)", cu.get("cuCtxGetCurrent"))
    cu.cuCtxSetCurrent(cu.get("cuDevicePrimaryCtxRetain", 0))
    show("the flag outlives that release", bool(cu.get("cuCtxGetFlags") & CONTEXT_SYNC_MEMOPS))


def attributes(cu: Library, kind: str, address: int) -> None:
    for name, attribute in PLAIN_ATTRIBUTES.items():
        show(f"{kind}: {name}", cu.get("cuPointerGetAttribute", attribute, address))
    for name, attribute in {"CONTEXT": CONTEXT, "HOST_POINTER": HOST_POINTER}.items():
        value = cu.get("cuPointerGetAttribute", attribute, address)
        show(f"{kind}: {name}", "not NULL" if value > 0 else value)
    show_result(f"{kind}: setting SYNC_MEMOPS", cu.cuPointerSetAttribute(byref(c_int(1)), SYNC_MEMOPS, address))
    show(f"{kind}: SYNC_MEMOPS then", cu.get("cuPointerGetAttribute", SYNC_MEMOPS, address))


def show_dmabuf(cu: Library, question: str, address: int, size: int, flags: int = 0) -> None:
    fd = c_int()
    show_result(question, cu.cuMemGetHandleForAddressRange(byref(fd), address, size, DMA_BUF_FD, flags))


def pointers(cu: Library) -> None:
    memory, pageable = cu.get("cuMemAlloc_v2", SIZE), ctypes.create_string_buffer(SIZE)
    host = ctypes.addressof(pageable)
    attributes(cu, "cuMemAlloc", memory)
    show_dmabuf(cu, "cuMemAlloc: dmabuf", memory, SIZE)
    show_dmabuf(cu, "cuMemAlloc: dmabuf with the PCIe mapping", memory, SIZE, 1)
    show_dmabuf(cu, "cuMemAlloc: dmabuf of part of a page", memory, 100)
    show_result("cuMemAlloc: copy past the end", cu.cuMemcpyHtoD_v2(memory + SIZE - 1, b"xx", 2))
    attributes(cu, "cuMemAllocHost", cu.get("cuMemAllocHost_v2", SIZE))
    show("pageable: MEMORY_TYPE", cu.get("cuPointerGetAttribute", MEMORY_TYPE, host))
    show_result("pageable: as the device's side of a copy", cu.cuMemcpyHtoD_v2(host, b"x", 1))
    show_result("pageable: unregistering", cu.cuMemHostUnregister(host))
    show_result("pageable: registering", cu.cuMemHostRegister_v2(host, SIZE, 0))
    show_result("registered: registering again", cu.cuMemHostRegister_v2(host, SIZE, 0))
    show("registered: MEMORY_TYPE", cu.get("cuPointerGetAttribute", MEMORY_TYPE, host))
    show_result("registered: unregistering", cu.cuMemHostUnregister(host))


def virtual_memory(cu: Library) -> None:
    start, copy, size = cu.get("cuMemAddressReserve", 3 * SIZE, 0, 0, 0), ctypes.create_string_buffer(4), c_uint64()
    for address in (start, start + SIZE):
        cu.cuMemMap(address, SIZE, 0, cu.get("cuMemCreate", SIZE, PINNED_ON_DEVICE_0_FOR_RDMA, 0), 0)
    show_result("cuMemMap: copy before cuMemSetAccess", cu.cuMemcpyHtoD_v2(start, b"x", 1))
    cu.cuMemSetAccess(start, 2 * SIZE, READ_WRITE_FOR_DEVICE_0, 1)
    result = cu.cuMemcpyHtoD_v2(start + SIZE - 2, b"both", 4) or cu.cuMemcpyDtoH_v2(copy, start + SIZE - 2, 4)
    show("cuMemMap: copy across two mappings", -result or copy.raw.decode())
    attributes(cu, "cuMemMap", start + SIZE)
    show("cuMemMap: size by cuMemGetAddressRange", -cu.cuMemGetAddressRange_v2(0, byref(size), start) or size.value)
    show_dmabuf(cu, "cuMemMap: dmabuf of two mappings", start, 2 * SIZE)
    show_dmabuf(cu, "cuMemMap: dmabuf with a hole", start, 3 * SIZE)
    show_result("cuMemMap: IPC handle", cu.cuIpcGetMemHandle(ctypes.create_string_buffer(64), start))
    show_result("cuMemMap: cuMemFree", cu.cuMemFree_v2(start))


def run_time(cu: Library, cuda: Library) -> None:
    entry, status, described = c_uint64(), c_int(), ctypes.create_string_buffer(128)
    result = cuda.cudaGetDriverEntryPointByVersion(b"cuNoSuchCall", byref(entry), 12000, 0, byref(status))
    show("cudaGetDriverEntryPointByVersion cuNoSuchCall", -result or f"{entry.value}, status {status.value}")
    show("run-time: current context at first", cu.get("cuCtxGetCurrent"))
    memory = cuda.get("cudaMalloc", SIZE)
    show("run-time: cudaMalloc binds the primary", cu.get("cuCtxGetCurrent") == cu.get("cuDevicePrimaryCtxRetain", 0))
    kinds = {"cudaMalloc": memory, "cudaMallocHost": cuda.get("cudaMallocHost", SIZE), "pageable": described}
    for kind, address in kinds.items():
        result = cuda.cudaPointerGetAttributes(described, address)
        show(f"run-time: type and device of {kind}", -result or struct.unpack_from("2i", described))
    cuda.cudaDeviceReset()
    show("run-time: MEMORY_TYPE after cudaDeviceReset", cu.get("cuPointerGetAttribute", MEMORY_TYPE, memory))
    show("run-time: cudaMalloc works after that", cuda.get("cudaMalloc", SIZE) > 0)


def main() -> None:
    try:
        cu, cuda = Library("libcuda.so.1"), Library("libcudart.so")
    except OSError as error:
        sys.exit(f"{error}; this needs CUDA, or `srdlab run --accel 1`")
    for topic in (initialization, look_ups, contexts, pointers, virtual_memory):
        topic(cu)
    in_new_thread(lambda: run_time(cu, cuda))


if __name__ == "__main__":
    main()
