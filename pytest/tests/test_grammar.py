"""Fault specs, fault files and device profiles, as people write them."""

from datetime import timedelta

import pytest
from srdlab._control import ffi

from srdlab.spec import faults, profile, protocol
from srdlab.spec.faults import Fault
from srdlab.util.errors import UsageError
from support import TESTS, srdlab

U64_MAX = 2**64 - 1


def meaning(fault):
    """The bytes of the rule's struct srdlab_fault, without its `spec`."""
    rule = fault.to_c()
    rule.spec = bytes(256)
    return bytes(ffi.buffer(rule))


@pytest.mark.parametrize(
    ("spec", "fields"),
    [
        ("mr-exhausted:size=2M..8M", {"min_size": 2 * 2**20, "max_size": 8 * 2**20}),
        ("mr-exhausted:size=..1.5k", {"min_size": 0, "max_size": 1536}),
        ("mr-exhausted:size=1GiB..", {"min_size": 2**30, "max_size": U64_MAX}),
        ("mr-exhausted:size=4096", {"min_size": 4096, "max_size": 4096}),
        ("rnr:to=1,p=0.1", {"node": 2**32 - 1, "to": 1, "probability": 0.1, "count": U64_MAX}),
        (" RNR : P = 25% , ", {"probability": 0.25}),
        ("delay:time=1.5MS,what=Completion", {"time_ns": 1_500_000, "on_completion": True}),
        ("error:status=RNR,op=write", {"status": 10, "ops": 0b1100}),
        ("fail:verb=ibv_alloc_pd,errno=enomem", {"verb": 3, "error": 12}),
        ("chaos", {"probability": 0.2}),
    ],
)
def test_spec(spec, fields):
    rule = Fault(spec).to_c()
    assert {name: getattr(rule, name) for name in fields} == fields


def test_python_takes_the_same_keys():
    typed = Fault("hold:to=1,time=2000000ns,pkt=CTS+LONGREAD_*,what=packet")
    assert (
        Fault("hold", to=1, time=timedelta(milliseconds=2), pkt=["CTS", "LONGREAD_*"], what="packet").spec == typed.spec
    )
    assert list(typed.to_c().packets) == [1 << 3, 0, 0b111, 0]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("", "unknown kind ''"),
        ("delay", "delay needs 'time'"),
        ("delay:time=5", "time: '5' is not a time with a unit"),
        ("delay:time=5mz", "unknown unit of time 'mz'; did you mean 'ms'?"),
        ("rnr:p=1.5", "p: '1.5' is not a probability"),
        ("rnr:p=nan", "is not a probability"),
        ("rnr:p=0,1", "'1' is not key=value"),
        ("rnr:p=1,P=0", "'p' is given twice"),
        ("rnr:every=0", "every: 0 is out of range"),
        ("rnr:node=-1", "node: -1 is out of range"),
        ("rnr:size=8M..2M", "is empty"),
        ("rnr:size=2X", "is not a whole number such as"),
        ("rnr:window=4", "rnr takes no 'window'"),
        ("mr-exhausted:to=1", "mr-exhausted takes no 'to'"),
        ("hold:pkt=READ_NAK", "did you mean 'READ_NACK'?"),
        ("hold:op=reed", "did you mean 'read'?"),
        ("fail:verb=create_qq", "did you mean 'create_qp'?"),
        ("fail:verb=reg_mr,errno=ENOMEN", "did you mean 'ENOMEM'?"),
        ("error:status=0", "status: 0 is out of range"),
        ("kill:victim=targt", "did you mean 'target'?"),
        pytest.param("rnr:size=" + "1" * 5000, "is not a whole number such as", id="long-size"),
        pytest.param("rnr:size=0x" + "f" * 5000, "is too long for a number", id="long-hex"),
        pytest.param(f"delay:time=.{'1' * 5000}s", "is not a time", id="long-time"),
        pytest.param("rnr:pkt=[!\udcff]TS", "unknown packet type", id="not-utf-8"),
    ],
)
def test_wrong_spec(spec, message):
    with pytest.raises(UsageError) as raised:
        Fault(spec)
    assert message in str(raised.value)


FAULT_FILE = """\
version = 1

[[fault]]
kind = "mr-exhausted"  # café
size = "2m..8m"

[[fault]]
kind = "error"
status = "rnr"
delivered = true
op = ["send", "read"]
"""
PROFILE_FILE = """\
version = 1
base = "p4d"  # café
max_qp = 8

[observed]
max_mr_size = "2g"
rnr_delay = "3ms"
rdma_write = true
"""
SAVED_AS = {
    "plain": str.encode,
    "BOM": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "UTF-16": lambda text: text.encode("utf-16"),
    "cp1252": lambda text: text.encode("cp1252"),
    "upper case": lambda text: text.upper().encode(),
    "mixed case": lambda text: text.replace("[[fault]]", "[[Fault]]", 1).replace("kind", "Kind").encode(),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_files_load_the_same_however_saved(tmp_path, form):
    path = tmp_path / "file.toml"
    path.write_bytes(SAVED_AS[form](FAULT_FILE))
    expected = Fault("mr-exhausted:size=2M..8M"), Fault("error:status=10,delivered=1,op=send+read")
    assert list(map(meaning, faults.load(path))) == list(map(meaning, expected))

    path.write_bytes(SAVED_AS[form](PROFILE_FILE))
    loaded = profile.load(path)
    assert loaded.values == profile.load("p4d").values | {
        "max_qp": 8,
        "max_mr_size": 2**31,
        "rnr_delay": 3 * 10**6,
        "rdma_write": True,
    }
    assert loaded.observed == {"max_mr_size", "rnr_delay", "rdma_write"}


@pytest.mark.parametrize(
    ("load", "text", "old", "new", "message"),
    [
        (faults.load, FAULT_FILE, '"error"', '"eror"', "8: unknown kind 'eror'; did you mean 'error'?"),
        (faults.load, FAULT_FILE, "delivered", "deliverd", "10: unknown key 'deliverd'; did you mean 'delivered'?"),
        (faults.load, FAULT_FILE, '"2m..8m"', '"2q"', "5: size: '2q' is not"),
        (faults.load, FAULT_FILE, '"2m..8m"', "2m..8m", "5: not valid TOML"),
        (faults.load, FAULT_FILE, 'status = "rnr"', "", "7: error needs 'status'"),
        (faults.load, FAULT_FILE, 'kind = "error"', "", "7: this [[fault]] has no 'kind'"),
        (faults.load, FAULT_FILE, "[[fault]]", "[[faults]]", "3: unknown key 'faults'; did you mean 'fault'?"),
        (faults.load, FAULT_FILE, "version = 1", "version = 2", "1: this fault file has version 2"),
        (
            lambda path: faults.load(path, 2),
            FAULT_FILE,
            "delivered = true",
            "to = 2",
            "10: fault 'error:status=rnr,to=2': there",
        ),
        (faults.load, FAULT_FILE, "delivered = true", "to = [0, 1]", "10: to: it takes one value"),
        (faults.load, FAULT_FILE, "delivered", "p", "10: p: it is not a switch"),
        (faults.load, FAULT_FILE, "delivered = true", 'pkt = "[C,]TS"', "10: pkt: unknown packet type"),
        (faults.load, FAULT_FILE, "true", "[" * 3000, " it nests over 32 levels deep"),
        (faults.load, FAULT_FILE, "delivered", "p" + ".a" * 1500, " it nests over 32 levels deep"),
        (faults.load, FAULT_FILE, "true", "1" * 5000, " it nests over 32 levels deep, or has a number of over 100"),
        (faults.load, FAULT_FILE, "true", "0x" + "f" * 5000, " it nests over 32 levels deep, or has a number"),
        (profile.load, "", "", "", "1: this profile is empty"),
        (faults.load, "", "", "", "1: there is no [[fault]] table"),
        (
            profile.load,
            PROFILE_FILE,
            "rnr_delay",
            "rnr_dealy",
            "7: unknown profile key 'rnr_dealy'; did you mean 'rnr_delay'?",
        ),
        (profile.load, PROFILE_FILE, "= 8", "= 0", "3: max_qp: 0 is out of range"),
        (profile.load, PROFILE_FILE, "rdma_write = true", "max_qp = 9", "8: 'max_qp' is given twice"),
        (profile.load, PROFILE_FILE, "[observed]", "[observd]", "5: unknown table 'observd'; did you mean 'observed'?"),
        (profile.load, PROFILE_FILE, "p4d", "p4", "2: unknown base profile 'p4'; did you mean 'p4d'?"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 else "",
)
def test_mistake_is_reported_with_file_line_and_cause(tmp_path, load, text, old, new, message):
    path = tmp_path / "file.toml"
    path.write_bytes(text.replace(old, new).replace("\n", "\r\n").encode("utf-8-sig"))
    with pytest.raises(UsageError) as raised:
        load(path)
    assert str(raised.value).startswith(f"{path}:{message}")


def test_what_is_shipped_loads():
    assert profile.shipped_names() == ["c5n", "efa4", "p4d", "p5", "p5en", "p6"]
    for name in profile.shipped_names():
        assert profile.load(name).values.keys() == profile.KEYS.keys()
    assert all(faults.load(path.stem) for path in faults.SHIPPED.glob("*.toml"))
    assert [Fault(kind.example).kind for kind in faults.KINDS.values()] == list(faults.KINDS)


def test_version_1_files_still_load():
    assert [fault.spec for fault in faults.load(TESTS / "data/faults-v1.toml")] == [
        "rnr:to=1,p=0.1",
        "hold:pkt=CTS+EOR,time=2ms",
    ]
    assert profile.load(TESTS / "data/profile-v1.toml").values["max_mr_size"] == 2**30


def test_packet_fields_fill_their_headers():
    for each in protocol.packet_types().values():
        end = each.fields[-1].offset + each.fields[-1].size
        assert each.header_size - end in (0, 4), each.name
        assert all(field.offset % field.size == 0 for field in each.fields), each.name


def test_list():
    listed = srdlab("list", "faults").stdout
    assert all(kind.example in listed for kind in faults.KINDS.values())
    assert [line.split()[0] for line in srdlab("list", "devices").stdout.splitlines()] == profile.shipped_names()
    grades = dict(line.split()[:3:2] for line in srdlab("list", "devices", "p5en").stdout.splitlines())
    assert (grades["max_mr_size"], grades["max_qp"]) == ("observed", "assumed")
