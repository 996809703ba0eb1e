"""srdlab bench: its arithmetic, its outputs, and that its trials run. No test here looks at how long anything took."""

import json
import shutil
from xml.etree import ElementTree

import pytest

from srdlab.bench import callgrind, model_costs, plot, table, trials  # noqa: F401 (model_costs registers its measures)
from srdlab.bench.figures import Comparison, Row, Stats, mean_of
from srdlab.bench.measures import MEASURES, SRD_LOCAL
from srdlab.bench.runner import EFA, NEWER, SRD, SRD_RINGS, TCP, Runner
from srdlab.util import installation
from srdlab.util.errors import SrdlabError
from support import ROOT, SRDLAB, runtime, srdlab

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


@pytest.mark.parametrize(
    ("own", "word"), [([8, 9, 10], "within the noise"), ([8, 9, 9], "MISSED"), ([8, 10, 10], "met")]
)
def test_size_of_a_sweep_misses_only_if_every_round_does(own, word):
    goal = Comparison("srd", ("efa",), at_least=0.95, beyond_noise=True)
    assert table.as_text([Row("64 B", "MB/s", {"srd": own, "efa": [10] * 3}, [goal], 64)]).endswith(f"0.95  {word}")


def test_sweep_is_judged_by_its_geometric_mean():
    sweep = sweep_of(srd=[80, 5, 2.5], efa=[10, 20, 40])
    mean = mean_of(sweep, Comparison("srd", ("efa",), at_least=0.95))
    assert (mean.verdicts[0].value.median, mean.verdicts[0].word) == (pytest.approx(0.5), "missed")
    lines = table.as_markdown({"sweep": [*sweep, mean]}).splitlines()[2:]
    assert [line.split("|")[1].split()[1:3] for line in lines] == [["geometric", "mean"], ["the", "worst"]]


def baseline_with(tmp_path, content):
    """A stand-in for another release, whose bench writes that record."""
    (tmp_path / "record").write_text(content)
    (tmp_path / "srdlab").write_text(f'#!/bin/sh\ncp "{tmp_path}/record" "$8"\n')
    (tmp_path / "srdlab").chmod(0o755)
    return Runner({"target": "model"}, baseline=str(tmp_path / "srdlab"))


def test_baseline_is_read_from_a_record_of_version_1(tmp_path):
    content = (ROOT / "pytest/tests/data/bench-1.json").read_text()
    rows = json.loads(content)["measures"]["bandwidth"]
    wanted = {row["what"]: row["contenders"]["efa"]["samples"][0] for row in rows}
    assert trials.baseline_bandwidths(baseline_with(tmp_path, content)) == wanted
    assert list(wanted) == ["at 64 KiB", "at 1 MiB"]


@pytest.mark.parametrize(
    ("content", "why"),
    [("", "Expecting value"), ('{"version": 2}', "its version is 2"), ("[]", "no figures of efa for bandwidth")],
)
def test_baseline_without_figures_fails(tmp_path, content, why):
    with pytest.raises(SrdlabError, match=f"gave no record: .*{why}"):
        trials.baseline_bandwidths(baseline_with(tmp_path, content))


def test_local_trial_that_crosses_the_card_is_refused(runner):
    contender = SRD_LOCAL.with_env({"FI_SRD_ENABLE_SHM_TRANSFER": "0"})
    with pytest.raises(SrdlabError, match="that were to go by memory"):
        trials.single_process(runner, contender, "-e", "-n", 64, "messages", transfers=64)


def test_rings_contender_must_drive_the_rings(tmp_path):
    default = installation.library_folders()[0].parent
    done, results = bench(tmp_path, "rate", "--newer-libfabric", default, "--contenders", SRD_RINGS.name)
    assert done.returncode == 125
    assert "goes through libefa" in results["measures"]["rate"][0]["absent"][SRD_RINGS.name]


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
    assert (comparison["verdict"], comparison["lacking"]) == ("no goal", ["newer"])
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
        (["--baseline", "/nowhere"], 2, "--baseline: '/nowhere' is no command"),
        (["latency", "--plot", "x.svg"], 2, "--plot needs a sweep"),
        (["--hosts", "localhost"], 2, "the benchmarks need two hosts"),
        (["startup", "--contenders", "newer"], 125, "everything was skipped"),
        (["startup", "--contenders", "srd", "--env", "FI_PROVIDER=tcp"], 125, "srd failed"),
    ],
)
def test_refusal(tmp_path, words, status, message):
    done = srdlab("bench", *words, cwd=tmp_path)
    assert (done.returncode, message in done.stderr) == (status, True), done.stderr


def test_every_measure_is_listed_with_a_summary():
    listed = dict(line.split(maxsplit=1) for line in srdlab("bench", "--list").stdout.splitlines())
    assert list(listed) == list(MEASURES)
    assert all(each.summary and each.summary in listed[name] for name, each in MEASURES.items())


@needs_valgrind
@pytest.mark.slow
@pytest.mark.versions
@pytest.mark.timeout(MEASURE_SECONDS + 10)
@pytest.mark.parametrize("name", MEASURES)
def test_measure_has_every_contender(tmp_path, name):
    rivals = "--newer-libfabric", runtime("libfabric-2.6"), "--baseline", SRDLAB
    done, record = bench(tmp_path, name, *rivals, timeout=MEASURE_SECONDS)
    assert done.returncode == 0, done.stdout + done.stderr
    rows = record["measures"][name]
    for why in (why for row in rows for why in row["absent"].values()):
        pytest.skip(why)
    assert {each["verdict"] for row in rows for each in row["comparisons"]} - {"no goal"} <= {"met", "missed"}
    assert any(row["comparisons"] for row in rows)
