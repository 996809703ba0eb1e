"""Traces that other tools have saved, and traces that are too long to hold in memory."""

import fcntl
import gzip
import os
import pty
import random
import shutil
import struct
import subprocess
import termios
import tracemalloc
from contextlib import redirect_stdout, suppress
from dataclasses import replace

import pytest

from srdlab import cli
from srdlab.cli import trace as trace_command
from srdlab.control.trace import capture, ladder, reader, spool
from srdlab.control.trace.reader import Event, Flag, Kind
from srdlab.util.errors import UsageError
from support import TESTS, srdlab

TRACE = TESTS / "data/trace-v1.pcapng"
PREAMBLE = TRACE.read_bytes()[:76]
SEND = replace(Event(0, b"", *[0] * len(reader.HEADER_FIELDS)), version=1, node=1, length=8)
NAK = replace(SEND, status=10, flags=Flag.WILL_RETRY)


def block(kind, body):
    body += bytes(-len(body) % 4)
    return struct.pack("<II", kind, len(body) + 12) + body + struct.pack("<I", len(body) + 12)


def frame(event):
    content = reader.HEADER.pack(*(getattr(event, name) for name, _ in reader.HEADER_FIELDS)) + event.data
    return block(capture.BLOCK_PACKET, struct.pack("<5I", 0, 0, event.time_ns, len(content), len(content)) + content)


def tool(*words):
    if not shutil.which(words[0]):
        pytest.skip(f"needs {words[0]}")
    subprocess.run(words, check=True, capture_output=True, timeout=60)


@pytest.mark.parametrize(
    ("command", "tick_ns"),
    [
        ("editcap {trace} {out}", 1),
        ("editcap -F nsecpcap {trace} {out}", 1),
        ("editcap -F pcap {trace} {out}", 1000),
        ("mergecap -w {out} {trace}", 1),
        pytest.param("tshark -r {trace} -w {out}", 1, marks=pytest.mark.slow),
    ],
)
def test_saved_by_another_tool(tmp_path, command, tick_ns):
    out, zipped = tmp_path / "out", tmp_path / "out.gz"
    tool(*(word.format(trace=TRACE, out=out) for word in command.split()))
    zipped.write_bytes(gzip.compress(out.read_bytes()))
    events = [replace(each, time_ns=each.time_ns - each.time_ns % tick_ns) for each in reader.read(TRACE).events]
    assert reader.read(out) == reader.read(zipped) == reader.Trace(events, 0, None)


def test_merged_with_another_network_and_another_resolution(tmp_path):
    ethernet, coarse, merged = (tmp_path / name for name in ("ethernet", "coarse", "merged"))
    tool("editcap", "-T", "ether", TRACE, ethernet)
    tool("editcap", "-F", "pcap", TRACE, coarse)
    tool("mergecap", "-a", "-w", merged, ethernet, coarse, TRACE)
    expected = [*reader.read(coarse).events, *reader.read(TRACE).events]
    assert reader.read(merged).events == [replace(each, number=at + 1) for at, each in enumerate(expected)]
    with pytest.raises(UsageError, match="is a capture of some other network"):
        reader.read(ethernet)


def test_a_gap_counts_without_the_statistics(tmp_path):
    gap = replace(SEND, kind=Kind.GAP, data=b"70 records dropped here to bound the trace's size")
    (tmp_path / "trace").write_bytes(PREAMBLE + frame(SEND) + frame(gap) + frame(SEND))
    trace = reader.read(tmp_path / "trace")
    assert ([each.number for each in trace.events], trace.dropped, trace.cut_at) == ([1, 71, 72], 70, None)


def test_gzipped_through_a_pipe():
    with subprocess.Popen(["gzip", "-c", TRACE], stdout=subprocess.PIPE) as source:
        done = srdlab("trace", "/dev/stdin", stdin=source.stdout)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout == ladder.as_text(ladder.rows(reader.read(TRACE).events)) + "\n"


def test_damaged_gzip_is_read_up_to_the_damage(tmp_path):
    data, whole, path = gzip.compress(TRACE.read_bytes()), reader.read(TRACE).events, tmp_path / "cut"
    for damaged, least in (data[: len(data) // 2], 1), (data[:-1], len(whole)), (data[:-8] + bytes(8), len(whole)):
        path.write_bytes(damaged)
        trace = reader.read(path)
        assert trace.cut_at is not None
        assert trace.events == whole[: max(least, len(trace.events))]


def test_a_huge_block_is_damage(tmp_path):
    (tmp_path / "trace").write_bytes(PREAMBLE + frame(SEND) + struct.pack("<II", 9, 2**32 - 4))
    assert reader.read(tmp_path / "trace").cut_at == len(PREAMBLE + frame(SEND))


@pytest.mark.parametrize("options", ["--last 2", "--no-fold", "--numbers", "--svg /dev/null"])
def test_memory_does_not_grow_with_the_file(tmp_path, monkeypatch, options):
    """The first NAK's spell never ends, and other spells keep starting."""
    for module, name, value in (
        (ladder, "LOOKAHEAD", 20),
        (spool, "ROWS_PER_BATCH", 10),
        (spool, "BYTES_IN_MEMORY", 1000),
        (capture, "CHUNK", 1000),
    ):
        monkeypatch.setattr(module, name, value)

    def peak(spells):
        frames = b"".join(frame(replace(NAK, qp=qp)) * 3 + frame(replace(SEND, node=0)) for qp in range(spells))
        (tmp_path / "trace").write_bytes(PREAMBLE + frames)
        with open(os.devnull, "w", buffering=1) as sink, redirect_stdout(sink):
            tracemalloc.start()
            try:
                assert cli.main(["trace", *options.split(), str(tmp_path / "trace")]) == 0
                return tracemalloc.get_traced_memory()[1]
            finally:
                tracemalloc.stop()

    peak(100)
    assert peak(800) - peak(100) < 100_000  # to keep the further rows alone would take 300,000


def test_the_last_rows_are_those_of_the_whole_diagram():
    choose = random.Random(1).choice
    kinds = SEND, SEND, NAK, NAK, replace(NAK, qp=1), replace(SEND, qp=1), replace(SEND, node=0)
    events = [replace(choose(kinds), time_ns=at, number=at) for at in range(500)]
    rows = ladder.rows(events)
    assert any("[RNR for" in row.label for row in rows[-40:])
    for last in 1, 40, 2**64 - 1:
        assert list(ladder.stream_rows(events, last=last)) == rows[-last:]


def test_a_spell_is_as_long_as_it_likes_while_nothing_else_happens(monkeypatch):
    monkeypatch.setattr(ladder, "LOOKAHEAD", 20)
    events = [replace(event) for event in [NAK] * 100 + [SEND] * 100]
    assert [row.label.split("  ")[0] for row in ladder.rows(events)] == ["send x100"] * 2


def test_progress_shows_on_a_terminal(monkeypatch, capsys):
    monkeypatch.setattr(trace_command, "PROGRESS_DELAY_S", 0)
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    with open(terminal, "w") as stderr, monkeypatch.context() as patch:
        patch.setattr("sys.stderr", stderr)
        assert cli.main(["trace", "--last", "1", str(TRACE)]) == 0
    shown = b""
    with open(screen, "rb", buffering=0) as file, suppress(OSError):
        while chunk := file.read(4096):
            shown += chunk
    assert b"reading" in shown
    assert f"/{TRACE.stat().st_size / 1000:.2f}k".encode() in shown
    assert capsys.readouterr().out.endswith("dealloc_pd\n")
