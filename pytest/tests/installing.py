"""What the tests of the ways to install srdlab share."""

import os
import re
import subprocess

from support import ROOT

# A file that shows each part of the stack to be there.
PARTS = {
    "rdma-core": "lib/libibverbs.so.1",
    "libfabric": "lib/libfabric.so.1",
    "fabtests": "bin/fi_rdm_pingpong",
    "perftest": "bin/ib_read_bw",
}


def run(*words, cwd="/", **variables):
    """With none of this checkout's tools on PATH."""
    env = {name: value for name, value in os.environ.items() if not name.startswith(("PYTEST_", "PYTHON", "MAKE"))}
    env |= {"PATH": "/usr/local/bin:/usr/bin:/usr/sbin:/bin:/sbin", **variables}
    done = subprocess.run(words, cwd=cwd, env=env, capture_output=True, text=True, timeout=1500)
    assert done.returncode == 0, (done.stdout + done.stderr)[-6000:]
    return done.stdout


def parts_of(stack):
    return {name for name, sign in PARTS.items() if (stack / sign).exists()}


def files_naming_a_build(folder, *builds):
    """Whoever creates such a folder later could have a library loaded from it."""
    paths = [os.fsencode(f"{path}/") for path in (ROOT / ".deps", (ROOT / ".deps").resolve(), ROOT / "pytest", *builds)]
    contents = {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}
    assert contents
    return [file for file, content in contents.items() if any(path in content for path in (*paths, b"/srdlab-stack."))]


def fixed_run_paths(folder, given=None):
    """Those that would not move with the folder, apart from the prefix that the user named."""
    sections = run("sh", "-c", 'find "$0" -type f -exec readelf --dynamic {} + || true', folder)
    assert "(RPATH)" not in sections  # which, unlike RUNPATH, would not give way to --libfabric
    entries = {entry for path in re.findall(r"Library runpath: \[(.*)]", sections) for entry in path.split(":")}
    assert entries
    allowed = "$ORIGIN", str(given or os.environ.get("STACK") or "$ORIGIN")
    return [entry for entry in entries if not entry.startswith(allowed)]
