"""srdlab bench: its arithmetic, its outputs, and that its trials run. No test here looks at how long anything took."""

import json
import shutil
from xml.etree import ElementTree

import pytest

from srdlab.bench import callgrind, plot, table, trials
from srdlab.bench.figures import Comparison, Row, Stats
from srdlab.bench.measures import MEASURES
from srdlab.bench.runner import EFA, NEWER, SRD, TCP, Runner
from srdlab.util.errors import SrdlabError
from support import ROOT, runtime, srdlab

SVG = "{http://www.w3.org/2000/svg}"
# Contenders that busy-poll run ten times slower, or worse, when they share their cores.
MEASURE_SECONDS = 900
needs_valgrind = pytest.mark.skipif(not shutil.which("valgrind"), reason="needs valgrind")


@pytest.fixture
def runner():
    return Runner({"target": "model"})


def bench(tmp_path, *words, **options):
    done = srdlab("bench", *words, "--rounds", 1, "--json", tmp_path / "bench.json", **options)
    return done, json.loads((tmp_path / "bench.json").read_text())


def sweep_of(**lines):
    goal = Comparison("srd", ("efa",), at_least=0.95)
    return [
        Row(f"{size} B", "MB/s", {name: [line[at]] for name, line in lines.items()}, [goal], size)
        for at, size in enumerate((64, 128, 256))
    ]


@pytest.mark.parametrize(("unit", "rival", "ratios"), [("us", "low", (2, 1, 3)), ("MB/s", "high", (0.3, 0.1, 0.4))])
def test_ratios_are_within_rounds_and_against_the_best_rival(unit, rival, ratios):
    row = Row("", unit, {"own": [1, 6, 8], "low": [1, 2, 4], "high": [10, 20, 20]})
    verdict = row.judge(Comparison("own", ("low", "high")))
    assert (verdict.rival, verdict.value) == (rival, Stats(*ratios))


@pytest.mark.parametrize(
    ("comparison", "word", "lacking"),
    [
        (Comparison("a", ("b",), at_most=0.5), "met", ()),
        (Comparison("a", ("b",), at_most=0.49), "missed", ()),
        (Comparison("a", ("b",), at_least=0.51), "missed", ()),
        (Comparison("a", at_most=0.9), "missed", ()),
        (Comparison("a", ("b",)), "no goal", ()),
        (Comparison("a", ("b", "c"), at_least=0.5), "met", ("c",)),
        (Comparison("a", ("c",), at_most=9), "skipped", ("c",)),
        (Comparison("c", ("a",), at_most=9), "skipped", ("c",)),
    ],
)
def test_verdict(comparison, word, lacking):
    verdict = Row("", "us", {"a": [1], "b": [2]}).judge(comparison)
    assert (verdict.word, verdict.lacking) == (word, lacking)


def test_contenders_take_turns_and_one_that_fails_drops_out(runner):
    order = []

    def trial(contender):
        order.append(contender.name)
        if order.count("tcp") == 2 and contender is TCP:
            raise SrdlabError("it broke")
        return {"x": len(order)}

    row = runner.run([SRD, EFA, NEWER, TCP], trial, 3).row("x", "", "us")
    assert order == ["srd", "efa", "tcp", "tcp", "efa", "srd", "srd", "efa"]
    assert row.samples == {"srd": [1, 6, 7], "efa": [2, 5, 8]}
    assert row.absent == {"newer": "needs --newer-libfabric", "tcp": "failed: it broke"}
    assert runner.failures == ["tcp"]


def test_trial_that_bypasses_the_card_is_refused(runner):
    with runner.lab(EFA, nodes=1) as lab:
        lab.pair("fi_rdm_tagged_pingpong -p tcp -S 8 -I 1 -w 0")
        with pytest.raises(SrdlabError, match="the card carried only 0 bytes in 0 requests"):
            trials.check_traffic(lab, 1, 8)


def test_libc_is_charged_to_its_caller():
    profile = """
        ob=/bin/srdlab-workload
        1 5
        cob=/lib/libsrd-fi.so
        calls=1 0
        1 1130
        ob=/lib/libsrd-fi.so
        1 100
        cob=/lib/libc.so.6
        calls=1 0
        1 30
        cob=/lib/libefa.so.1
        calls=1 0
        1 1000
        ob=/lib/libefa.so.1
        1 200
        cob=/lib/libsrdlab-preload.so
        calls=1 0
        1 800
        ob=/lib/libsrdlab-preload.so
        1 800
        ob=/lib/libc.so.6
        1 30
    """
    counts = callgrind.by_owner(line.strip() for line in profile.splitlines())
    assert counts == {"program": 5, "provider": 130, "rdma-core": 200, "model": 800}


def test_markdown_gives_a_sweep_by_its_worst_size():
    text = table.as_markdown({"sweep": sweep_of(srd=[20, 9, 40], efa=[10, 10, 10])})
    cells = [cell.strip() for cell in text.splitlines()[2].strip("|").split("|")]
    what = "`sweep`: the worst of 3 sizes, 128 B (1 missed)"
    assert cells == [what, "srd / efa", "9.00 / 10.0 MB/s", "0.900", "at least 0.95", "MISSED"]


def test_plot_has_a_line_for_each_contender_and_keeps_text_as_text():
    svg = ElementTree.fromstring(plot.as_svg({"a": sweep_of(srd=[1, 10, 100], efa=[1, 1, 1])}, "<b>&\x1b"))
    rising, level = (
        [float(point.split(",")[1]) for point in line.get("points").split()] for line in svg.iter(f"{SVG}polyline")
    )
    assert rising[0] - rising[1] == pytest.approx(rising[1] - rising[2], abs=0.2)
    assert rising[0] > rising[1]
    assert level == [rising[0]] * 3
    assert svg[-1].text == r"<b>&\x1b"


def test_run_gives_a_table_and_a_record(tmp_path):
    done, record = bench(tmp_path, "startup", "--markdown", tmp_path / "bench.md")
    assert done.returncode == 0, done.stderr
    assert (record["version"], record["target"], record["cut_short"]) == (1, "model", None)
    memory = record["measures"]["startup"][-1]
    medians = {name: figures["median"] for name, figures in memory["contenders"].items()}
    (comparison,) = memory["comparisons"]
    assert comparison["value"]["median"] == medians["srd"] / medians["efa"]
    assert (comparison["at_most"], comparison["lacking"]) == (0.25, ["newer"])
    for text in (done.stdout, (tmp_path / "bench.md").read_text()):
        assert "no prediction for EFA hardware" in text
        assert table.number(comparison["value"]["median"]) in text
        assert "without newer" in text


@needs_valgrind
def test_instructions_are_divided_among_their_owners(runner):
    counts = trials.instructions(runner, SRD, "messages", 64, transfers=64)
    assert all(counts[part] > 20 for part in callgrind.PARTS)
    assert counts["all"] == pytest.approx(counts["provider"] + counts["model"] + counts["rdma-core"])


def test_fabtests_gives_a_time_for_each_size(runner):
    assert trials.fabtests(runner, SRD, "fi_rdm_tagged_bw", trials.Transfers((64, 4096), 8, window=4)).keys() == {
        64,
        4096,
    }


def test_all_to_all_reaches_every_rank(runner):
    assert trials.all_to_all(runner, SRD, nodes=3, exchanges=2)["MiB"] > 0


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["latncy"], 2, "unknown measure 'latncy'; did you mean 'latency'?"),
        (["--rounds", "0"], 2, "--rounds: 0 is out of range"),
        (["--contenders", "srd,udp"], 2, "unknown contender 'udp'"),
        (["--newer-libfabric", "/nowhere"], 2, "--newer-libfabric: there is no libfabric.so.1 in /nowhere"),
        (["latency", "--plot", "x.svg"], 2, "--plot needs a sweep"),
        (["--hosts", "localhost"], 2, "the benchmarks need two hosts"),
        (["startup", "--contenders", "newer"], 125, "everything was skipped"),
        (["startup", "--contenders", "srd", "--env", "FI_PROVIDER=tcp"], 125, "srd failed"),
    ],
)
def test_refusal(tmp_path, words, status, message):
    done = srdlab("bench", *words, cwd=tmp_path)
    assert (done.returncode, message in done.stderr) == (status, True), done.stderr


def test_every_measure_is_documented():
    page = (ROOT / "docs/performance.md").read_text()
    assert [name for name in MEASURES if f"`{name}`" not in page] == []


@needs_valgrind
@pytest.mark.slow
@pytest.mark.versions
@pytest.mark.timeout(MEASURE_SECONDS + 10)
@pytest.mark.parametrize("name", MEASURES)
def test_measure_has_every_contender(tmp_path, name):
    done, record = bench(tmp_path, name, "--newer-libfabric", runtime("libfabric-2.6"), timeout=MEASURE_SECONDS)
    assert done.returncode == 0, done.stdout + done.stderr
    rows = record["measures"][name]
    for why in (why for row in rows for why in row["absent"].values()):
        pytest.skip(why)
    assert {each["verdict"] for row in rows for each in row["comparisons"]} - {"no goal"} <= {"met", "missed"}
    assert any(row["comparisons"] for row in rows)
