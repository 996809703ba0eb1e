"""The file of expected failures: what it excuses, and how srdlab keeps it up to date."""

import pytest

from srdlab.scenarios import expectations
from srdlab.spec import expected
from srdlab.spec.expected import NewFailure
from srdlab.util.errors import UsageError
from support import runtime, srdlab

OWN = """\
# Ours.
version = 1

[[failure]]  # since the merge
provider = "srd"
symptom = "assert one == two"
tests = ["a", "b"]

[[failure]]
name = "discard"
provider = "efa"
since = "2.9"
fixed_in = "2.10"
symptom = "still waiting for *"
"""


@pytest.fixture
def own(tmp_path):
    (tmp_path / "own.toml").write_text(OWN)
    return tmp_path / "own.toml"


def test_releases_are_compared_by_number(own):
    rule = expected.load(own).failures[1]
    assert [rule.covers(release) for release in [(2, 8), (2, 9), (2, 10), (3, 0)]] == [False, True, False, False]


@pytest.mark.parametrize("release", [(2, 7), (3, 0)])
def test_unseen_release_has_the_rules_of_the_newest(release):
    for rules in expected.shipped():
        assert [rule.covers(release) for rule in rules] == [rule.covers((2, 6)) for rule in rules]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("version = 1", "version = 2", ":2: .*has version 2"),
        ('"2.10"', "2.10", ":13: 2.1 is not a release"),
        ('"2.10"', '"2.9"', ":9: fixed_in must be later"),
        ("tests =", "test =", ":7: .*did you mean 'tests'"),
        ('["a", "b"]', "[]", ":4: this .* has no tests"),
        ('"discard"', '"discrad"', ":9: .*did you mean 'discard'"),
        ('"still waiting for *"', '"*"', ":14: this symptom would excuse any failure"),
        ('provider = "srd"\n', "", ":4: this .* has no provider"),
        ('"srd"', '"srd."', ":5: 'srd.' is not a provider"),
        ("[[failure]]  #", "[[failures]]  #", ":4: .*did you mean 'failure'"),
    ],
)
def test_mistake_is_named_with_its_line(own, old, new, message):
    own.write_text(OWN.replace(old, new))
    with pytest.raises(UsageError, match=message):
        expected.load(own)


def test_update_keeps_comments_and_other_rules(own):
    new = [NewFailure("srd", "assert one == two", "c"), NewFailure("efa", 'a "quoted" \\ text', "d[x]")]
    expected.update(own, {(0, "a")}, new)
    assert [(rule.provider, rule.symptom, rule.tests) for rule in expected.load(own).failures] == [
        ("srd", "assert one == two", ("b", "c")),
        ("efa", "still waiting for *", ()),
        ("efa", 'a "quoted" \\ text', ("d[x]",)),
    ]
    assert own.read_text().startswith("# Ours.\nversion = 1\n\n[[failure]]  # since the merge\n")
    expected.update(own, {(0, "b"), (0, "c"), (1, ""), (2, "d[x]")}, [])
    assert expected.load(own) == ([], [])
    expected.update(own, (), new[:1])
    assert [rule.tests for rule in expected.load(own).failures] == [("c",)]


def test_symptom_leaves_out_what_varies():
    message = "after 20 s, the worker on node 1 (pid 77) wrote 8 bytes at 0x7f00\n\nState of the cards"
    assert expectations.symptom_in(message) == "the worker on node 1 (pid *) wrote 8 bytes at *"


NAMED = """
    import os, signal
    import pytest
    from srdlab.scenarios.upstream import Upstream

    def meet(lab, request):
        sender, receiver = lab.endpoints(2, tunables={"RX_SIZE": 64, "TX_SIZE": 64})
        Upstream(request.node, lab).has_bug("stale-context", sender)
        return receiver

    def fail_as_listed():
        class target:
            notices = [type("Notice", (), {"has_context": True})]
        assert not target.notices[0].has_context

    @pytest.mark.srdlab(provider="efa,srd")
    def test_listed(lab, request):
        meet(lab, request)
        fail_as_listed()

    @pytest.mark.srdlab(provider="efa,srd")
    def test_fixed(lab, request):
        meet(lab, request)

    @pytest.mark.srdlab(provider="efa,srd")
    def test_other_symptom(lab, request):
        os.kill(meet(lab, request).pid, signal.SIGSEGV)
        lab.until(lambda: False)

    @pytest.mark.srdlab(provider="srd,efa")
    def test_other_provider(lab, request):
        meet(lab, request)
        fail_as_listed()
"""


def test_expected_failure_needs_its_symptom_and_its_provider(pytester):
    pytester.makepyfile(NAMED)
    result = pytester.runpytest_subprocess("-rfxX", "-o", "xfail_strict=true", timeout=170)
    result.assert_outcomes(xfailed=1, xpassed=1, failed=2)
    result.stdout.fnmatch_lines_random(
        ["XFAIL *test_listed*", "XPASS *test_fixed*", "the expected failure is*signal 11*"]
    )


LISTED = """
    import os
    import pytest

    @pytest.mark.srdlab(patience=float(os.environ["PATIENCE"]))
    @pytest.mark.parametrize("number", [1, 2])
    def test_it(lab, number):
        sender, receiver = lab.endpoints(2, path="direct")
        if os.environ["BUG"] == "hang" and number == 1:
            lab.wait(receiver.recv(receiver.buffer(8)))
        if os.environ["BUG"] == "crash":
            receiver.worker.call(os.abort)
"""


@pytest.mark.slow
@pytest.mark.parametrize("words", [[], ["-n", "2"]], ids=["alone", "xdist"])
def test_own_file_follows_a_bug_from_its_coming_to_its_fix(pytester, monkeypatch, words):
    pytester.makepyfile(LISTED)
    path = pytester.path / "own.toml"

    def run(bug, *more, provider="srd", patience=1000):
        monkeypatch.setenv("BUG", bug)
        monkeypatch.setenv("PATIENCE", str(patience))
        options = f"--srdlab-provider={provider}", "--srdlab-expected=own.toml"
        result = pytester.runpytest_subprocess(*options, *words, *more, timeout=100)
        return result.ret, result.parseoutcomes()

    assert run("hang", "--srdlab-update-expected", patience=5) == (1, {"failed": 1, "passed": 1})
    assert expected.load(path).failures[-1].symptom == "still waiting for <receive of 8 B on node 1>"
    assert run("hang") == (0, {"xfailed": 1, "passed": 1})
    assert run("hang", provider="srd,efa", patience=5) == (1, {"failed": 1, "passed": 1})
    assert run("crash") == (1, {"failed": 2})
    assert run("none", "--srdlab-update-expected") == (0, {"xpassed": 1, "passed": 1})
    assert expected.load(path) == expected.shipped()


@pytest.mark.slow
@pytest.mark.versions
def test_suite_takes_out_a_bug_that_the_build_has_fixed(tmp_path):
    path = tmp_path / "own.toml"
    path.write_text(expected.SHIPPED.read_text().replace('fixed_in = "2.3"\n', ""))
    names = "send-to-a-dead-peer-fails-once[medium]", "notice-of-a-write-has-no-context"
    words = "--jobs", 1, "--libfabric", runtime("libfabric-2.6"), "--expected", path, "--update-expected"
    done = srdlab("test", *names, *words)
    assert (done.returncode, "1 xfailed, 1 xpassed" in done.stdout) == (0, True), done.stdout
    shipped, left = ({rule.name for rule in rules.failures} for rules in (expected.shipped(), expected.load(path)))
    assert shipped - left == {"error-per-packet"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--expected", "absent.toml"], "cannot read the file of expected failures"),
        (["--update-expected"], "name a file of your own"),
        (["--expected", "absent/own.toml", "--update-expected"], "its folder is missing"),
    ],
)
def test_unusable_file_is_one_error(tmp_path, words, message):
    done = srdlab("test", *words, cwd=tmp_path)
    assert (done.returncode, done.stdout, message in done.stderr) == (2, "", True)
