"""Backtraces of live processes, by each tool."""

import re
import shutil
import subprocess

import pytest

from srdlab.control import backtrace
from support import build


@pytest.fixture(params=backtrace.UNWINDERS)
def tool(request, monkeypatch):
    if not shutil.which(request.param):
        pytest.skip(f"needs {request.param}")
    monkeypatch.setattr(backtrace, "UNWINDERS", {request.param: backtrace.UNWINDERS[request.param]})
    return request.param


@pytest.fixture
def stuck(tmp_path):
    """Starts the program, built with those flags."""
    processes = []

    def start(*flags):
        processes.append(subprocess.Popen([build("stuck", tmp_path, *flags)], stdout=subprocess.PIPE))
        processes[-1].stdout.readline()
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.communicate()


def test_every_thread_is_unwound_and_goes_on(tool, stuck):
    process = stuck()
    main, second = backtrace.threads_of(process.pid)
    own = [str(frame) for frame in main.frames if frame.library == "stuck"]
    assert (main.tid, main.name) == (process.pid, "stuck")
    assert re.match(r"inlined_wait  stuck.c:\d+ main  stuck.c:\d+", " ".join(own))
    assert "second_thread" in [frame.function for frame in second.frames]
    assert process.poll() is None


def test_code_without_symbols_is_named_by_its_offset(tool, stuck):
    main, _ = backtrace.threads_of(stuck("-s").pid)
    assert any(re.fullmatch(r"stuck\+0x[0-9a-f]{3,4}", str(frame)) for frame in main.frames)


def test_reason_is_given_when_there_is_none(stuck, monkeypatch):
    process = stuck()
    with monkeypatch.context() as patch:
        patch.setenv("PATH", "/nowhere")
        with pytest.raises(backtrace.NoBacktrace, match="install elfutils or gdb"):
            backtrace.threads_of(process.pid)
    process.kill()
    process.wait()
    with pytest.raises(backtrace.NoBacktrace, match=r"has ended|install"):
        backtrace.threads_of(process.pid)
