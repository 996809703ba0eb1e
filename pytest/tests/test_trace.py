"""Recording a run, and reading it with srdlab trace and with tshark."""

import shutil
import subprocess
from collections import Counter
from dataclasses import fields, replace
from xml.etree import ElementTree

import pytest
from srdlab._control import ffi

from srdlab.control.trace import ladder, reader, svg
from support import TESTS, reported, srdlab

NO_REGISTRATION = "mr-exhausted:node=0,size=2M..8M"


@pytest.fixture(scope="module")
def nack(tmp_path_factory):
    """A trace of a READ NACK, and the report of the same run."""
    folder = tmp_path_factory.mktemp("nack")
    _, report = reported(
        folder, "pair", "--trace", folder / "trace", "--fault", NO_REGISTRATION, "--", "srdlab-transfer"
    )
    return folder / "trace", report


def labels(*words):
    done = srdlab("trace", *words)
    assert (done.returncode, done.stderr) == (0, "")
    return [line[30:] for line in done.stdout.splitlines()[1:]]


def test_trace_agrees_with_the_counts(nack):
    path, report = nack
    trace = reader.read(path)
    assert (trace.dropped, trace.cut_at) == (0, None)
    assert (
        Counter(each.name for each in trace.events if each.kind == reader.Kind.PACKET and not each.status)
        == report["packets"]
    )
    assert sum(each.kind == reader.Kind.COMMAND for each in trace.events) == sum(
        node["counters"]["submitted_cmds"] for node in report["nodes"]
    )
    data = [each.packet_type.decode(each.data) for each in trace.events if each.packet_type and each.name == "CTSDATA"]
    assert sum(header["seg_length"] for header in data) == 4 * 2**20


def test_ladder_tells_the_story(nack):
    rows = labels("--no-commands", "--last", 7, nack[0])
    assert [row.split()[0] for row in rows] == [
        "LONGREAD_TAGRTM",
        "fault",
        "reg_mr",
        "READ_NACK",
        "LONGCTS_TAGRTM",
        "CTS",
        "CTSDATA",
    ]
    assert "msg_length=4194304" in rows[0]
    assert NO_REGISTRATION in rows[1]
    assert rows[2].endswith("failed: ENOMEM")
    assert rows[6].startswith(f"CTSDATA x{nack[1]['packets']['CTSDATA']} ")
    assert "|------------>|   READ_NACK" in srdlab("trace", nack[0]).stdout


def test_filters(nack):
    path, report = nack
    assert len(labels("--no-fold", "--pkt", "ctsdata", path)) == report["packets"]["CTSDATA"]
    assert [row.split()[0] for row in labels("--pkt", "READ_NACK,LONG*", path)] == [
        "LONGREAD_TAGRTM",
        "READ_NACK",
        "LONGCTS_TAGRTM",
    ]
    assert any("failed: ENOMEM" in row for row in labels("--node", 0, path))
    assert not any("failed: ENOMEM" in row for row in labels("--node", 1, path))
    assert labels("--qp", "1:0", path) == labels("--qp", 0, path) != labels("--qp", 7, path) == []
    assert "did you mean 'READ_NACK'" in srdlab("trace", "--pkt", "READNACK", path).stderr


def test_svg(nack, tmp_path):
    assert srdlab("trace", "--svg", tmp_path / "out.svg", nack[0]).returncode == 0
    texts = [
        element.text for element in ElementTree.parse(tmp_path / "out.svg").iter("{http://www.w3.org/2000/svg}text")
    ]
    assert set(labels(nack[0])) | {"node 0", "node 1"} <= set(texts)


def test_svg_keeps_any_label_as_text(nack):
    row = ladder.rows(reader.read(nack[0]).events, ladder.Filter())[0]
    drawing = svg.as_svg([replace(row, label="</text><script>&\x00\x1b\udcff")], 0)
    assert ElementTree.fromstring(drawing)[-1][-1].text == r"</text><script>&\x00\x1b\udcff"


def test_tshark_reads_it_with_the_dissector(nack, tmp_path):
    if not shutil.which("tshark"):
        pytest.skip("needs tshark")
    (tmp_path / "srdlab.lua").write_text(srdlab("trace", "--dissector").stdout)

    def tshark(shown, *columns):
        command = ["tshark", "-X", f"lua_script:{tmp_path}/srdlab.lua", "-r", nack[0], "-Y", shown, "-T", "fields"]
        done = subprocess.run(
            [*command, *(f"-e{column}" for column in columns)], capture_output=True, text=True, check=True, timeout=60
        )
        return done.stdout.splitlines()

    assert Counter(tshark("efa_rdm && srdlab.status == 0", "efa_rdm.name")) == nack[1]["packets"]
    assert tshark("efa_rdm.type == 129", "srdlab.node", "srdlab.to_node", "efa_rdm.msg_length") == ["1\t0\t4194304"]
    assert tshark("srdlab.kind == 2", "frame.comment") == [f"{NO_REGISTRATION} fired on match 1"]
    assert tshark("_ws.lua.error || _ws.malformed", "frame.number") == []


def test_trace_survives_a_crash(tmp_path):
    done = srdlab("pair", "--trace", tmp_path / "trace", "--fault", "kill:pkt=LONGREAD_*", "--", "srdlab-transfer")
    assert done.returncode == 137
    rows = labels("--no-commands", tmp_path / "trace")
    assert rows[-1].startswith("fault kill:pkt=LONGREAD_* fired")
    assert any(row.startswith("EAGER_TAGRTM") for row in rows)


def test_size_is_bounded_and_keeps_both_ends(tmp_path):
    path = tmp_path / "trace"
    done = srdlab("pair", "--trace", path, "--trace-size", "64K", "--fault", NO_REGISTRATION, "--", "srdlab-transfer")
    trace = reader.read(path)
    assert path.stat().st_size <= 64 * 2**10
    assert f"dropped {trace.dropped} records" in done.stderr
    assert (trace.events[0].text, trace.events[-1].kind) == ("open_device", reader.Kind.COMMAND)
    drawn = srdlab("trace", path)
    assert f"{trace.dropped} records dropped here" in drawn.stdout
    assert f"dropped {trace.dropped} records" in drawn.stderr


def test_cut_off_trace_is_read_up_to_the_cut(nack, tmp_path):
    data, whole, path = nack[0].read_bytes(), reader.read(nack[0]).events, tmp_path / "cut"
    lengths, ends = [], [int.from_bytes(data[4:8], "little")]
    while ends[-1] < len(data):
        ends.append(ends[-1] + int.from_bytes(data[ends[-1] + 4 : ends[-1] + 8], "little"))
    for size in [*range(4, 400), *range(400, len(data), 4099), len(data) - 1]:
        path.write_bytes(data[:size])
        trace = reader.read(path)
        # A file that ends with a whole frame is, byte for byte, what editcap writes.
        assert (
            trace.cut_at is None if size in ends[1:] else trace.cut_at == max(end for end in [0, *ends] if end <= size)
        )
        assert trace.events == whole[: len(trace.events)]
        lengths.append(len(trace.events))
    assert lengths[-1] == len(whole)
    done = srdlab("trace", path)
    assert (done.returncode, "READ_NACK" in done.stdout, "is cut off" in done.stderr) == (0, True, True)


@pytest.mark.parametrize(
    ("content", "message"), [(b"", "is empty"), (b"hello, world", "is not a pcapng file"), (None, "cannot read")]
)
def test_not_a_trace(tmp_path, content, message):
    if content is not None:
        (tmp_path / "file").write_bytes(content)
    done = srdlab("trace", tmp_path / "file")
    assert done.returncode == 2
    assert message in done.stderr


def test_reader_knows_all_that_the_model_writes():
    for enum, tag in (reader.Kind, "enum trace_kind"), (reader.Flag, "enum trace_flag"):
        assert {f"TRACE_{member.name}": member.value for member in enum} == ffi.typeof(tag).relements
    assert [field.name for field in fields(reader.Event)][2:-1] == [name for name, _ in reader.HEADER_FIELDS]
    assert reader.HEADER.size == ffi.sizeof("struct trace_header")


def test_version_1_trace_still_opens():
    assert [row.split()[0] for row in labels("--pkt", "LONG*,read,EOR", TESTS / "data/trace-v1.pcapng")] == [
        "LONGREAD_TAGRTM",
        "RDMA",
        "EOR",
    ]
