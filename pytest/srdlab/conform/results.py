"""Running the probes on a lab's card, and collecting the answers."""

import json
import tempfile
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass

from srdlab.conform import runner
from srdlab.conform.probe import TIMEOUT_SECONDS, Answer, Outcome
from srdlab.conform.probes import PROBES
from srdlab.lab import Lab
from srdlab.targets import factory
from srdlab.targets.testbed import HostLost
from srdlab.util.errors import EXIT_TIMEOUT, SrdlabError

LAST_LINES = 10


@dataclass(frozen=True)
class Results:
    identity: dict[str, str]  # the card's name; the instance type and the driver's version, if sysfs has them
    answers: dict[str, Answer]  # one for each probe
    cut_short: str | None = None  # why the host was lost, if it was


def parse(output: str, status: int, loss: HostLost | None = None) -> Results:
    """Reads the runner's output. If the runner ended early, the answers that it gave until then are kept."""
    answers, other_output = {}, []
    for line in output.splitlines():
        try:
            record = json.loads(line.partition(runner.MARK)[2])
            answers[record["name"]] = Answer(Outcome(record["outcome"]), record["value"])
        except ValueError:
            other_output.append(line)

    ending = "timed out" if status == EXIT_TIMEOUT else f"exited with {status}"
    identity = answers.pop(runner.IDENTITY, None)
    if identity is None and loss:
        raise loss
    if identity is None:
        raise SrdlabError("\n".join([f"the probes {ending} before their first answer", *other_output[-LAST_LINES:]]))
    if identity.outcome is not Outcome.ANSWERED:
        raise SrdlabError(f"cannot open the card as an EFA device: {identity.value}")
    missing = Answer(Outcome.FAILED, f"the probes {ending} first" if status else "the host's srdlab lacks this probe")
    if loss:
        missing = Answer(Outcome.SKIPPED, "the host was lost first")
    answers = {probe.name: answers.get(probe.name, missing) for probe in PROBES}
    return Results(json.loads(str(identity.value)), answers, str(loss) if loss else None)


def collect(options: Mapping[str, object], nic: int = 0, disruptive: bool = False) -> Results:
    """Runs the probes in a lab that is made with these options."""
    timeout = TIMEOUT_SECONDS + sum(probe.timeout for probe in PROBES if disruptive or not probe.disruptive)
    # On hardware, nothing may stand between the probes and the card.
    for_target = {"nics": nic + 1, "wire": True} if factory.target_of(options).meets("model") else {"tap": False}
    with closing(Lab(**options, **for_target, nodes=1)) as lab, tempfile.TemporaryFile() as log:
        command = [lab.python, "-m", runner.__name__, f"--nic={nic}", *["--disruptive"] * disruptive]
        try:
            status, loss = lab.testbed.run(command, timeout=timeout, stdout=log, stderr=log).status, None
        except HostLost as error:
            status, loss = error.exit_status, error
        log.seek(0)
        return parse(log.read().decode(errors="replace"), status, loss)
