"""A sanitized libfabric keeps its checks under programs that are not sanitized, and its reports arrive whole."""

import re
import shutil
import subprocess

import pytest

from srdlab.util import installation, sanitizer
from support import build, srdlab

slow = pytest.mark.slow
FINDING = "AddressSanitizer: heap-use-after-free in read_freed_block"
WITH_BUG = "--env=HEAP_BUG=1"
# One program opens libfabric with dlopen(), and the other is linked with it.
PROGRAMS = {"dlopen": ["srdlab-transfer", "-s", "8"], "linked": ["fi_rdm", "-p", "efa"]}


def sanitized_libfabric(folder, kind, symbol):
    """The stack's libfabric, made to depend on a sanitizer and on heap_bug.c as if they were part of it."""
    original = next(path for each in installation.library_folders() if (path := each / "libfabric.so.1").exists())
    library = shutil.copy(original, folder / "libfabric.so.1")
    bug = build("heap_bug", folder, "-shared", "-fPIC", f"-fsanitize={kind}")
    for change in (["--add-needed", bug], ["--set-rpath", original.parent]):
        subprocess.run(["patchelf", *change, library], check=True, timeout=60)
    with open(library, "ab") as file:
        file.write(f"\0{symbol}\0".encode())  # by which an instrumented library is known
    return folder


@pytest.fixture(scope="module")
def sanitized(tmp_path_factory):
    return sanitized_libfabric(tmp_path_factory.mktemp("sanitized"), "address", "__asan_init")


def assert_whole_report(output):
    for part in ("ERROR: AddressSanitizer: heap-use-after-free", "#100 ", "freed by thread", "SUMMARY:"):
        assert part in output


@pytest.mark.parametrize("program", ["dlopen", pytest.param("linked", marks=slow)])
def test_run_passes_until_the_heap_is_misused(sanitized, program):
    words = "--strict", "--libfabric", sanitized, "--", *PROGRAMS[program]
    clean, buggy = srdlab("pair", *words), srdlab("pair", WITH_BUG, *words)
    assert (clean.returncode, clean.stderr) == (0, "")
    assert buggy.returncode == 1
    assert_whole_report(buggy.stderr)


@slow
@pytest.mark.parametrize("program", PROGRAMS)
def test_first_report_of_tsan_ends_the_program(tmp_path, program):
    words = (
        "--timeout=30",
        "--libfabric",
        sanitized_libfabric(tmp_path, "thread", "__tsan_init"),
        "--",
        *PROGRAMS[program],
    )
    clean, buggy = srdlab("pair", *words), srdlab("pair", WITH_BUG, *words)
    assert (clean.returncode, clean.stderr) == (0, "")
    assert (buggy.returncode, "ThreadSanitizer: heap-use-after-free" in buggy.stderr) == (66, True)


@slow
@pytest.mark.parametrize(("program", "status"), [("linked", 1), ("dlopen", 125)])
def test_library_that_srdlab_was_not_told_of_is_checked_or_refused(sanitized, tmp_path, program, status):
    (wrapper := tmp_path / PROGRAMS[program][0]).write_text(
        f'#!/bin/sh\nLD_LIBRARY_PATH={sanitized} exec {PROGRAMS[program][0]} "$@"\n'
    )
    wrapper.chmod(0o755)
    done = srdlab("pair", WITH_BUG, "--", wrapper, *PROGRAMS[program][1:])
    assert done.returncode == status
    assert ("heap-use-after-free" if program == "linked" else "too late to check the heap") in done.stderr


@slow
def test_only_a_sanitized_program_has_its_leaks_checked(sanitized, tmp_path):
    (source := tmp_path / "leak.c").write_text(
        "#include <stdlib.h>\nint main(void) { for (int i = 0; i < 9; i++) malloc(8); }\n"
    )
    for flags, status in (([], 0), (["-fsanitize=address"], 1)):
        subprocess.run(["cc", "-w", "-fno-builtin", *flags, source, "-o", tmp_path / "leak"], check=True, timeout=60)
        done = srdlab("run", "--libfabric", sanitized, "--", "bash", "-c", f"{tmp_path}/leak; exit $?")
        assert (done.returncode, "LeakSanitizer" in done.stderr) == (status, bool(status))


@slow
def test_report_of_a_worker_fails_the_test_even_if_it_may_die(sanitized, pytester):
    pytester.makepyfile("""
        import contextlib
        from srdlab.libfabric.domain import Domain

        def test_survivor(lab):
            lab.endpoints(2)

        def test_victim(lab):
            _, victim = lab.endpoints(2)
            victim.worker.may_die = True
            with contextlib.suppress(Exception):
                victim.close()
                victim.worker.call(Domain.close, victim.domain)
    """)
    options = f"--srdlab-libfabric={sanitized}", "--srdlab-env=1:HEAP_BUG=1"
    result = pytester.runpytest_subprocess(*options, timeout=150)
    assert not result.parseoutcomes().get("passed")
    output = result.stdout.str()
    assert (
        len(re.findall(rf"^E +AssertionError: the worker on node 1 .* has a report of {FINDING}$", output, re.M)) == 2
    )
    assert_whole_report(output)


@slow
def test_report_is_the_signature_of_a_hunt(sanitized, tmp_path):
    (tmp_path / "plan.toml").write_text('steps = [{ id = 1, node = 0, do = "send", peer = 1, size = 8 }]\n')
    words = "hunt", "--plan", "plan.toml", "--libfabric", sanitized, "--no-shrink"
    assert srdlab(*words, cwd=tmp_path).returncode == 0
    done = srdlab(*words, WITH_BUG, cwd=tmp_path)
    assert done.returncode == 1
    assert f"FINDING  efa: {FINDING}\n" in done.stdout
    assert_whole_report(done.stdout)


@pytest.mark.parametrize(
    ("output", "kind", "functions"),
    [
        (
            "==7==ERROR: AddressSanitizer: heap-buffer-overflow on address 0x60 at pc 0x7f\nWRITE of size 9 at 0x60\n"
            "    #0 0x7f1 in memcpy ../../src/libsanitizer/sanitizer_common/interceptors.inc:827\n"
            "    #1 0x7f2 in copy src/iov.c:5\n    #2 0x7f3  (/lib/libfabric.so.1+0x12)\n\n"
            "allocated by thread T0 here:\n    #0 0x7f4 in grow src/pool.c:9\n",
            "AddressSanitizer: heap-buffer-overflow",
            ["copy"],
        ),
        (
            "==7==ERROR: AddressSanitizer: attempting double-free on 0x60 in thread T0:\n"
            "    #0 0x7f1 in __interceptor_free (/lib/libasan.so.8+0xb7)\n    #1 0x7f2 in release src/a.c:5\n",
            "AddressSanitizer: attempting double-free",
            ["release"],
        ),
        (
            "WARNING: ThreadSanitizer: data race (pid=7)\n  Write of size 4 at 0x7b by thread T1:\n"
            "    #0 count src/a.c:5 (libfabric.so.1+0x12)\n",
            "ThreadSanitizer: data race",
            ["count"],
        ),
        (
            "src/a.c:5:9: runtime error: shift exponent 64 is too large\n    #0 0x7f2 in mask src/a.c:5\n",
            "UndefinedBehaviorSanitizer: runtime error",
            ["mask"],
        ),
    ],
)
def test_report_is_named_without_its_addresses(output, kind, functions):
    assert sanitizer.report_in(f"a line before\n{output}") == sanitizer.Report(kind, functions)
    assert sanitizer.report_in("libfabric:7:core:warn: ERROR: no report\n") is None
