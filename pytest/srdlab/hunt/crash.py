"""Turning a workload driver's crash or hang into a finding that names the function."""

import re
import shutil
import signal
import subprocess
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from srdlab.hunt.history import Finding
from srdlab.hunt.record import DriverResult
from srdlab.util import sanitizer

# Many different bugs crash in these helpers of libfabric's, so a signature names their caller.
HELPERS = ("dlist_", "slist_", "ofi_buf", "ofi_ibuf", "list_")


@cache
def _has_symbols(library: str) -> bool:
    """In a stripped library, addr2line would name whichever exported function is nearest."""
    return Path(library).is_file() and b"\0.symtab\0" in Path(library).read_bytes()


@cache
def _source_locations(offset: int, library: str) -> list[tuple[str, str]]:
    """(function, file:line) at an offset, innermost inlined function first. Without symbols, library+offset."""
    lines = []
    if shutil.which("addr2line") and _has_symbols(library):
        command = ["addr2line", "--functions", "--inlines", "--basenames", "--exe", library, hex(offset)]
        lines = subprocess.run(command, capture_output=True, text=True, check=False).stdout.splitlines()
    known = [
        (name, "" if "?" in line else line) for name, line in zip(lines[::2], lines[1::2], strict=False) if name != "??"
    ]
    return known or [(f"{Path(library).name}+{offset:#x}", "")]


def _culprit(functions: Iterable[str], otherwise: str) -> str:
    return next((name for name in functions if not name.startswith(HELPERS)), otherwise)


def describe(node: int, driver: DriverResult) -> Finding:
    own = [
        frame for frame in driver.frames if Path(frame[1]).name.startswith(("libfabric", f"lib{driver.provider}-fi"))
    ]
    # A return address points at the instruction after the call.
    locations = [location for offset, library in own for location in _source_locations(offset - 1, library)]
    call = driver.call or "no call"
    if report := sanitizer.report_in(driver.output):
        what = f"{report.kind} in {_culprit(report.functions, call)}"
    elif driver.signal == signal.SIGPROF:
        what = f"a spin in {call}"
    elif driver.signal == signal.SIGALRM or driver.status is None:
        what = f"a deadlock in {call}"
    elif driver.signal:
        what = f"{signal.Signals(driver.signal).name} in {_culprit((name for name, _ in locations), call)}"
        # One function of a debug build can have many.
        if assertion := re.search(r"Assertion [`'](.*)' failed", driver.output):
            what += f", asserting {assertion[1]}"
    else:
        what = f"exit status {driver.status} in {call}"
    frames = [f"  {name}  {line}".rstrip() for name, line in locations]
    return Finding(driver.provider, what, "\n".join([f"node {node} was in {call}", *frames, driver.output]).strip())
