"""`srdlab hunt -- CMD` finds planted bugs, passes their fixes, and gives commands that replay what it found."""

import json
import platform
import re
import shlex

import pytest

from support import MPI_SETTINGS, ROOT, build, mpi_command, srdlab

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86-64, where the supervisor runs")
PROGRAMS = ROOT / "pytest/programs"
WITH_ENDPOINT = f"-I{PROGRAMS}", PROGRAMS / "endpoint.c", PROGRAMS / "oob.c", "-pthread", "-ldl"
REPLAYS = 10
# Exits with 3 in about half of the seeds.
COIN = "sh", "-c", "test $(head -c 1 /dev/urandom | od -An -tu1) -lt 128 || { echo rank $$ lost >&2; exit 3; }"


def hunt(tmp_path, *words, timeout=90):
    done = srdlab("hunt", "--json", "seeds.json", *words, cwd=tmp_path, timeout=timeout)
    assert (tmp_path / "seeds.json").exists(), done.stderr
    return done, json.loads((tmp_path / "seeds.json").read_text())


def printed(done, label):
    return shlex.split(re.search(rf"^ +{label}: +srdlab (.*)", done.stdout, re.MULTILINE)[1])


def signatures(done):
    return re.findall(r"^FINDING  (.*)", done.stdout, re.MULTILINE)


def test_failing_seeds_are_grouped_recorded_and_replayed(tmp_path):
    done, record = hunt(tmp_path, "--seeds", 12, "--", *COIN)
    failed = [each for each in record["seeds"] if each["signature"]]
    assert (done.returncode, signatures(done)) == (1, ["the program exits with 3: rank N lost"])
    assert (record["version"], record["complete"], len(record["seeds"])) == (1, True, 12)
    assert f"{12 - len(failed)} passed, {len(failed)} failed, 1 finding" in done.stdout
    assert "fails with 0 fault decisions and 0 switches" in done.stdout
    assert [file.read_text() in done.stdout for file in (tmp_path / "srdlab-findings").iterdir()] == [True]
    passed = next(each for each in record["seeds"] if not each["signature"])
    replays = printed(done, "replay"), failed[0]["replay"][1:], passed["replay"][1:]
    assert [srdlab(*words, cwd=tmp_path).returncode for words in replays] == [1, 1, 0]


def test_fail_fast_and_time_end_the_search(tmp_path):
    _, record = hunt(tmp_path, "--fail-fast", "--no-shrink", "--", *COIN)
    assert [bool(each["signature"]) for each in reversed(record["seeds"])].count(True) == 1
    done, record = hunt(tmp_path, "--time", 0.1, "--", "true")
    assert (done.returncode, record["complete"], bool(record["seeds"])) == (0, True, True)


@pytest.mark.parametrize(("options", "status"), [((), 0), (["--strict"], 125)])
def test_hunt_that_proves_nothing_says_so(tmp_path, options, status):
    script = "echo >>runs; sleep $(wc -l <runs)"
    done, _ = hunt(tmp_path, "--seeds", 2, "--jobs", 1, "--fault", "rnr", *options, "--", "sh", "-c", script)
    assert done.returncode == status
    for doubt in ("carried no traffic", "fault 'rnr' never fired", "runs do not repeat"):
        assert doubt in done.stderr


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("--provider srd -- true", 2, "--provider does not go with a command"),
        ("--nodes 3", 2, "--nodes needs a command"),
        ("--", 2, "there is no command"),
        ("--no-faults --fault chaos -- true", 2, "--no-faults does not go with"),
        ("--switches 5..2 -- true", 2, "--switches"),
        ("-- no-such-program", 125, "the command cannot be run"),
    ],
)
def test_mistake_is_no_finding(tmp_path, words, status, message):
    done = srdlab("hunt", *words.split(), cwd=tmp_path)
    assert (done.returncode, message in done.stderr) == (status, True), done.stderr


@pytest.fixture(scope="module")
def supervised(tmp_path_factory):
    return build("supervised", tmp_path_factory.mktemp("supervised"), "-O1", "-pthread", stack=False)


def test_threads_without_switches_run_one_after_another(supervised):
    def turns(seed, *options):
        done = srdlab("run", "--deterministic", "--seed", seed, *options, "--", supervised, "race")
        return len(re.findall(r"(\w)\1*", done.stdout))

    seed = next(seed for seed in range(50) if turns(seed) > 8)
    assert turns(seed, "--switches", "none") == 4
    assert turns(seed, "--switches", "1..1000000") == turns(seed)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "signature"),
    [
        ("exec $0 crash", r"the program gets SIG\w+, after a crash in crash"),
        ("$0 crash 2>/dev/null; exit 7", r"the program exits with 7.*, after a crash in crash"),
        ("exec $0 deadlock", "a hang: every thread waits for ever"),
        ("echo 'a.c:1:2: runtime error: overflow' >&2", "UndefinedBehaviorSanitizer: runtime error"),
    ],
)
def test_signature_names_the_failure(tmp_path, supervised, script, signature):
    done, _ = hunt(tmp_path, "--seed", 1, "--", "sh", "-c", script, supervised)
    assert done.returncode == 1
    assert re.fullmatch(signature, *signatures(done)), done.stdout


def planted_bug(name, variant, folder, mpi_provider="srd"):
    """The options and the command."""
    if name == "write-order":
        return "--pair", "--", "srdlab-write-flag", *["--fixed"] * (variant == "fixed"), "{port}", "{server}"
    if name == "any-source":
        env = MPI_SETTINGS["mpich"] | {"FI_PROVIDER": mpi_provider}
        settings = (f"--env={key}={value}" for key, value in env.items())
        return "--nodes", 4, *settings, "--", *mpi_command("mpich", "planted_any_source", folder), variant
    options = {"eagain": ("--set", "max_sq_wr=64"), "death": ("--fault", "kill:node=1,after=4,p=0.03")}.get(name, ())
    return *options, "--pair", "--", build("planted", folder, *WITH_ENDPOINT), name, variant, "{port}", "{server}"


def find_and_replay(tmp_path, words, evidence):
    done, record = hunt(tmp_path, "--seeds", 500, "--fail-fast", *words, timeout=1500)
    print(len(record["seeds"]), "seeds", done.stdout, done.stderr)
    assert done.returncode == 1
    assert re.search(evidence, done.stdout)
    assert "do not repeat" not in done.stderr
    for _ in range(REPLAYS):
        replay = srdlab(*printed(done, "replay"), cwd=tmp_path, timeout=300)
        assert (replay.returncode, signatures(replay)) == (1, signatures(done))
    return done, len(record["seeds"])


PLANTED = {
    "write-order": "the record has not arrived",
    "eagain": "fi_tsend: Resource temporarily unavailable",
    "reuse": "another block's data|buffer-changed",
    "race": r"(?s)FINDING  a hang.*pthread_cond_wait",
    "death": r"(?s)FINDING  a hang.* receive  planted.c",
    "any-source": "the reports are out of order",
}
EACH_PLANTED = [pytest.param(name, marks=[pytest.mark.versions] * (name == "any-source")) for name in PLANTED]


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("name", EACH_PLANTED)
def test_planted_bug_is_found_and_replays(tmp_path, name):
    find_and_replay(tmp_path, planted_bug(name, "planted", tmp_path), PLANTED[name])


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("name", EACH_PLANTED)
def test_fixed_program_passes(tmp_path, name):
    done, _ = hunt(tmp_path, "--seeds", 16, "--strict", *planted_bug(name, "fixed", tmp_path), timeout=500)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.slow
def test_poller_does_not_keep_a_sibling_from_its_lock(tmp_path):
    options = "--seed", 0, "--switches", "none", "--report", "report.json"
    done, _ = hunt(tmp_path, *options, *planted_bug("race", "fixed", tmp_path))
    assert done.returncode == 0, done.stdout
    assert json.loads((tmp_path / "report.json").read_text())["virtual_seconds"] < 1


@pytest.mark.slow
@pytest.mark.versions
def test_last_sends_of_a_rank_leave_before_its_qp_is_destroyed(tmp_path):
    words = planted_bug("any-source", "fixed", tmp_path, mpi_provider="efa")
    done, _ = hunt(tmp_path, "--seed", 0, "--no-faults", "--no-shrink", "--strict", *words)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_libefa_loses_a_qp_that_is_made_while_another_is_destroyed(tmp_path):
    program = build("qp_churn", tmp_path, "-pthread", "-libverbs")
    _, seeds = find_and_replay(tmp_path, ["--", program], "FINDING .*: polled != -EINVAL")
    done, _ = hunt(tmp_path, "--seeds", max(2 * seeds, 20), "--", program, "serial", timeout=1500)
    assert done.returncode == 0, done.stdout


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_efa_crashes_if_an_endpoint_is_enabled_while_its_cq_is_polled(tmp_path):
    words = "--", build("enable_while_polling", tmp_path, *WITH_ENDPOINT), "efa"
    done, _ = find_and_replay(tmp_path, words, r"(?s)the crash:.*smr_ep_progress.*poll_cq")
    stacks = srdlab(*printed(done, "in gdb"), cwd=tmp_path, input="bt\nthread 1\nbt\n", timeout=300).stdout
    # shm's endpoint is on its CQ's list from its binding on, and gets its region only when it is enabled.
    assert re.search(r"(?s)#0 [^#]*smr_ep_progress.*endpoint_open_sharing_cq", stacks), stacks
