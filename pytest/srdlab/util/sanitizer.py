"""Sanitized builds: what a library needs to have its checks work, and the reports in a program's output."""

import os
import platform
import re
import shutil
import subprocess
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import IO

from srdlab.util import elf
from srdlab.util.errors import SrdlabError

# Without these, UBSan and TSan print a report and go on, and so a test would pass.
HALTING = {"UBSAN_OPTIONS": "halt_on_error=1:print_stacktrace=1", "TSAN_OPTIONS": "halt_on_error=1"}
MAX_REPORT_SIZE = 2**20

_START = (
    r"^(?:={10,}\n+)?(?:==\d+==ERROR|WARNING): (?P<tool>\w+Sanitizer): (?P<kind>.+?)(?: on | \(|:|$)"
    r"|^\S+:\d+(?::\d+)?: runtime error: "
)
_FRAME = r"^ +#\d+ (?:0x\w+ in )?([A-Za-z_]\S*) (.*)"
# Frames of the run-time itself, such as its memcpy(), by their source file or library.
_RUNTIME_PLACE = re.compile(r"libsanitizer/|compiler-rt/|lib(?:clang_rt\.)?(?:a|t|l|ub)san\b")


@dataclass(frozen=True)
class Build:
    runtime: str | None  # the library that has to be preloaded; UBSan needs none


@dataclass(frozen=True)
class Report:
    kind: str  # such as "AddressSanitizer: heap-use-after-free"
    functions: list[str]  # of the first stack, innermost first


def _output_of(*command: str) -> str:
    env = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    return os.fsdecode(subprocess.run(command, capture_output=True, env=env, timeout=60, check=False).stdout)


def _runtime_of(library: Path, name: str) -> str:
    linked = re.search(rf"lib(?:clang_rt\.)?{name}\S* => (/.*) \(0x", _output_of("ldd", str(library)))
    if linked:
        return linked[1]
    # clang leaves it to the program to supply the run-time.
    for file in (f"libclang_rt.{name}.so", f"libclang_rt.{name}-{platform.machine()}.so"):
        if shutil.which("clang") and os.path.isabs(path := _output_of("clang", f"-print-file-name={file}").strip()):
            return path
    raise SrdlabError(f"{library} is a sanitized build, and neither ldd nor clang finds its run-time, lib{name}")


@cache
def _build_of(library: Path, _modified_ns: int) -> Build | None:
    for name in ("asan", "tsan"):
        if elf.has_name(library, f"__{name}_init"):
            return Build(_runtime_of(library, name))
    return Build(None) if elf.has_name(library, "__ubsan_handle_", whole=False) else None


def build_of(library: Path) -> Build | None:
    """None unless the library was built with a sanitizer."""
    return _build_of(library, library.stat().st_mtime_ns)


def report_in(output: str) -> Report | None:
    """The first report in a program's output."""
    start = re.search(_START, output, re.MULTILINE)
    if not start:
        return None
    first_stack = re.search(r"(?:^ +#\d+ .*\n?)+", output[start.end() :], re.MULTILINE)
    frames = re.findall(_FRAME, first_stack[0] if first_stack else "", re.MULTILINE)
    return Report(
        f"{start['tool']}: {start['kind']}" if start["tool"] else "UndefinedBehaviorSanitizer: runtime error",
        [name for name, place in frames if not name.startswith("__") and not _RUNTIME_PLACE.search(place)],
    )


def tail_with_report(output: IO[bytes], size: int) -> str:
    """The last `size` bytes of a program's output, or more if a sanitizer's report starts before them."""
    end = os.fstat(output.fileno()).st_size
    data = os.pread(output.fileno(), MAX_REPORT_SIZE, max(end - MAX_REPORT_SIZE, 0))
    report = re.search(_START.encode(), data, re.MULTILINE)
    start = max(len(data) - size, 0)
    return data[min(start, report.start()) if report else start :].decode(errors="replace").strip()
