"""`srdlab test`: choosing scenarios, its exit status, and the suite on other run-times and under chaos."""

import re
from xml.etree import ElementTree

import pytest

import manual
from srdlab.scenarios import groups
from srdlab.spec import expected
from support import runtime, srdlab


def counts(done):
    return {word: int(number) for number, word in re.findall(r"(\d+) (\w+)", done.stdout.splitlines()[-1])}


def test_names_are_listed_and_unique():
    listing = srdlab("list", "scenarios").stdout
    assert {"read-nack", "zcpy-fi-more", "peer-mr-desc", "av-paths"} <= set(re.findall(r"^(\S+):", listing, re.M))
    names = [line.split()[0].rstrip(":") for line in listing.splitlines()]
    assert len(set(names)) == len(names)


def test_docs_name_every_group_and_every_excuse():
    page = manual.page("scenarios.md")
    assert [
        name
        for name in (
            *(each.name for each in groups.groups()),
            *(rule.name for rules in expected.shipped() for rule in rules),
        )
        if f"`{name}`" not in page
    ] == []


def test_names_choose_and_other_peoples_settings_do_not(tmp_path):
    (tmp_path / "pytest.ini").write_text("[pytest]\naddopts = --no-such-option\n")
    (tmp_path / "conftest.py").write_text("raise SystemExit")
    (tmp_path / "srdlab.py").write_text("raise SystemExit")
    done = srdlab("test", "complex_product", "native-write[delivery]", "--seed", 5, "--junit", "out.xml", cwd=tmp_path)
    assert (done.returncode, counts(done)["passed"]) == (0, 2)
    seeds = ElementTree.parse(tmp_path / "out.xml").findall(".//property[@name='srdlab_seed']")
    assert [seed.get("value") for seed in seeds] == ["5", "5"]


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["read-nak"], 2, "did you mean 'read-nack'?"),
        (["--target", "hw"], 2, "--target hw needs --hosts"),
        (["--hosts", "a,b", "--device", "p5"], 2, "--device does not go with the target 'hw'"),
        (["--junit", "/no/such/folder/out.xml"], 2, "there is no folder"),
        (["--provider", "nope"], 125, "has no provider 'nope'"),
        (["native-read", "--device", "c5n"], 125, "every scenario was skipped"),
    ],
)
def test_refusals(words, status, message):
    done = srdlab("test", *words)
    assert (done.returncode, message in done.stderr) == (status, True), done.stderr


@pytest.mark.parametrize(
    ("name", "sabotage", "complaint"),
    [
        ("native-read", ["--fault", "corrupt:op=read"], "first differ at byte"),
        (
            "message-falls-back-to-long-cts[mr-exhausted-longread-tagged-expected]",
            ["--env", "FI_EFA_USE_DEVICE_RDMA=0"],
            "never fired",
        ),
        ("counters-count-each-message-once[medium]", ["--env", "FI_EFA_INTER_MAX_MEDIUM_MESSAGE_SIZE=9000"], "LONGCTS"),
    ],
    ids=["wrong-data", "no-fault", "other-protocol"],
)
def test_scenarios_can_fail(name, sabotage, complaint):
    done = srdlab("test", name, "--jobs", 1, *sabotage)
    assert (done.returncode, complaint in done.stdout) == (1, True), done.stdout


@pytest.mark.slow
@pytest.mark.versions
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("builds", "words"),
    [
        (["libfabric-2.6"], []),
        (["libfabric-2.6", None], ["--", "-k", "not test_program"]),
        ([None, "libfabric-2.6"], ["--", "-k", "not test_program"]),
        ([None], ["--fault", "chaos", "--", "-k", "not test_program"]),
        ([None], ["--device", "c5n", "--", "-k", "not test_program"]),
        (["libfabric-2.6"], ["--env", "FI_EFA_MR_CACHE_ENABLE=0", "--", "-k", "not test_program"]),
    ],
    ids=["2.6", "2.6-with-2.1", "2.1-with-2.6", "chaos", "c5n", "no-mr-cache"],
)
def test_suite(builds, words):
    prefixes = ",".join(str(runtime(name)) if name else "" for name in builds)
    done = srdlab("test", "--jobs", 1, "--libfabric", prefixes, *words, timeout=880)
    assert done.returncode == 0, done.stdout[-6000:]
    lacked_by_card = sum(map(int, re.findall(r"^SKIPPED \[(\d+)\] .*, which the card .* lacks$", done.stdout, re.M)))
    assert (lacked_by_card > 0) == ("c5n" in words)
    assert counts(done)["passed"] > 2 * (counts(done).get("skipped", 0) - lacked_by_card)
