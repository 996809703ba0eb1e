"""Running the probes on a lab's card, and collecting the answers."""

import json
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass

from srdlab.conform import runner
from srdlab.conform.probe import TIMEOUT_SECONDS, Answer, Outcome
from srdlab.conform.probes import PROBES
from srdlab.errors import EXIT_TIMEOUT, SrdlabError
from srdlab.lab import Lab

LAST_LINES = 10


@dataclass(frozen=True)
class Survey:
    identity: dict[str, str]  # the card's name; the instance type and the driver's version, where the host tells them
    answers: dict[str, Answer]  # one for each probe


def parse(output: str, status: int) -> Survey:
    """A run that was cut short keeps the answers that it gave."""
    answers, chatter = {}, []
    for line in output.splitlines():
        try:
            record = json.loads(line.partition(runner.MARK)[2])
            answers[record["name"]] = Answer(Outcome(record["outcome"]), record["value"])
        except ValueError:
            chatter.append(line)

    ending = "timed out" if status == EXIT_TIMEOUT else f"exited with {status}"
    identity = answers.pop(runner.IDENTITY, None)
    if identity is None:
        raise SrdlabError("\n".join([f"the probes {ending} before their first answer", *chatter[-LAST_LINES:]]))
    if identity.outcome is not Outcome.ANSWERED:
        raise SrdlabError(f"cannot open the card as an EFA device: {identity.value}")
    missing = Answer(Outcome.FAILED, f"the probes {ending} first" if status else "the host's srdlab lacks this probe")
    return Survey(json.loads(str(identity.value)), {probe.name: answers.get(probe.name, missing) for probe in PROBES})


def take(options: Mapping[str, object], nic: int = 0, disruptive: bool = False) -> Survey:
    """The options are a Lab's."""
    timeout = TIMEOUT_SECONDS + sum(probe.timeout for probe in PROBES if disruptive or not probe.disruptive)
    # On hardware, nothing may stand between the probes and the card.
    for_target = {"nics": nic + 1} if options["target"] == "model" else {"tap": False}
    with closing(Lab(**options, **for_target, nodes=1)) as lab:
        command = [lab.python, "-m", runner.__name__, f"--nic={nic}", *["--disruptive"] * disruptive]
        result = lab.run(command, timeout=timeout, check=False)
    return parse(result.output, result.status)
