"""The cffi modules: _control for the model's C headers and the hunt's shared state, _verbs, and _fabric (libfabric)."""

import os
import re
from pathlib import Path

from cffi import FFI

ROOT = Path(__file__).resolve().parents[1]
PREFIXES = [ROOT / ".deps/stack", *([Path(os.environ["STACK"])] if os.environ.get("STACK") else [])]
STACK_LIBRARIES = [str(prefix / lib) for prefix in PREFIXES for lib in ("lib", "lib64")]

control = FFI()
for header in ("sim/include/srdlab.h", "sim/trace/format.h", "pytest/hunt_driver/shared_state.h"):
    control.cdef(re.sub(r"^#(?!define \w+ \d).*$", "", (ROOT / header).read_text(), flags=re.MULTILINE))
control.set_source(
    "srdlab._control",
    "#include <shared_state.h>\n#include <trace/format.h>",
    include_dirs=[str(ROOT / folder) for folder in ("sim", "sim/include", "pytest/hunt_driver")],
    library_dirs=[str(ROOT / "pytest/srdlab/lib")],
    libraries=["srdlab"],
    runtime_library_dirs=["$ORIGIN/lib"],
)

verbs = FFI()
verbs.cdef((ROOT / "pytest/ffi/verbs.cdef").read_text())
verbs.set_source(
    "srdlab._verbs",
    "#include <infiniband/verbs.h>\n#include <infiniband/efadv.h>",
    include_dirs=[str(prefix / "include") for prefix in PREFIXES],
    library_dirs=STACK_LIBRARIES,
    libraries=["ibverbs", "efa"],
    runtime_library_dirs=STACK_LIBRARIES,
)

fabric = FFI()
fabric.cdef((ROOT / "pytest/ffi/fabric.cdef").read_text())
fabric.set_source(
    "srdlab._fabric",
    "".join((ROOT / "pytest/ffi" / name).read_text() for name in ("shm_recorder.c", "fabric.c")),
    include_dirs=[str(prefix / "include") for prefix in (*PREFIXES, ROOT / "prov")],
    libraries=["dl"],
    runtime_library_dirs=STACK_LIBRARIES,
    # RUNPATH, unlike RPATH, gives way to LD_LIBRARY_PATH, by which --libfabric works.
    extra_link_args=["-Wl,--enable-new-dtags"],
)
