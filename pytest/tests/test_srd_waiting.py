"""Once fi_trywait has said 0, every event makes the wait descriptor readable, and nothing else does so often."""

import errno
import re

import pytest

from support import ROOT, build

pytestmark = [pytest.mark.srdlab(provider="srd"), pytest.mark.srdlab_needs("model")]
CARD_ALONE = {"ENABLE_SHM_TRANSFER": 0}
with_and_without_events = pytest.mark.parametrize("events", [True, False], ids=["events", "no-events"])


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return build("sleeper", tmp_path_factory.mktemp("sleeper"), f"-I{ROOT}/prov/include", "-lfabric")


@pytest.fixture
def sleeper(lab, program):
    def run(*words, events=True, **tunables):
        lab.configure(set={"cq_notifications": str(events).lower()})
        env = {f"FI_SRD_{name}": value for name, value in tunables.items()}
        output = lab.run([program, *words], env=env, timeout=30).output
        return {name: int(value) for name, value in re.findall(r"(\w+)=(\d+)", output.splitlines()[-1])}

    return run


@with_and_without_events
def test_end_of_a_back_off_wakes_the_sleeper(sleeper, events):
    seen = sleeper("back-off", events=events, RX_SIZE=32, TIMEOUT_INTERVAL=60_000, MAX_TIMEOUT=60_000, **CARD_ALONE)
    assert seen["rnr_retries"] > 0
    assert seen["error"] == 0


@pytest.mark.parametrize("tunables", [CARD_ALONE, {}], ids=["card", "default"])
def test_death_of_a_peer_wakes_the_sleeper(sleeper, tunables):
    assert sleeper("death", PEER_PROBE_INTERVAL=100, **tunables)["error"] == errno.ENOTCONN


@pytest.mark.parametrize("kind", ["card-reset", "card-removed"])
def test_loss_of_the_card_wakes_the_sleeper(lab, sleeper, kind):
    lab.configure(faults=[f"{kind}:count=1"])
    assert sleeper("unknown-sender", PEER_PROBE_INTERVAL=100, **CARD_ALONE)["error"] == errno.ENODEV


@pytest.mark.parametrize("provider", ["srd", "efa"])
def test_local_sender_that_is_not_in_the_av_wakes_the_sleeper(sleeper, provider):
    seen = sleeper("unknown-sender", provider)
    assert seen["error"] == 0
    assert provider == "srd" or seen["by_shm"] == 1


@with_and_without_events
@pytest.mark.parametrize("tunables", [CARD_ALONE, {}], ids=["card", "default"])
def test_idle_loop_sleeps(sleeper, events, tunables):
    assert sleeper("idle", events=events, **tunables)["turns"] < 100
