"""Runs on the card's host: every probe in a process of its own, and every answer as a line of standard output."""

import argparse
import json
import multiprocessing
import resource
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from multiprocessing.connection import Connection
from pathlib import Path

from srdlab.conform.probe import TIMEOUT_SECONDS, Answer, Outcome, Probe, Skip, Value
from srdlab.conform.probes import PROBES
from srdlab.conform.resources import error_name
from srdlab.verbs import Card

# Begins each answer, to tell it from the output of libraries and login scripts.
MARK = "srdlab-conform: "
IDENTITY = "identity"
IDENTITY_FILES = {
    "instance_type": "/sys/devices/virtual/dmi/id/product_name",
    "driver": "/sys/module/efa/version",
}
# A process that is stuck in the driver does not die when it is killed.
REAP_SECONDS = 5.0


def _answer(ask: Callable[[], Value], pipe: Connection) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    try:
        answer = Answer(Outcome.ANSWERED, ask())
    except Skip as reason:
        answer = Answer(Outcome.SKIPPED, str(reason))
    except OSError as error:
        answer = Answer(Outcome.FAILED, error_name(error))
    except Exception as error:
        answer = Answer(Outcome.FAILED, str(error) or type(error).__name__)
    pipe.send(answer)


def isolated(ask: Callable[[], Value], timeout: float) -> Answer:
    """Runs a probe in a child process, whose exit frees all of the probe's verbs objects, even after a crash."""
    forking = multiprocessing.get_context("fork")
    ours, theirs = forking.Pipe(duplex=False)
    child = forking.Process(target=_answer, args=(ask, theirs), daemon=True)
    with ours:
        with theirs:
            child.start()
        if not ours.poll(timeout):
            child.kill()
            child.join(REAP_SECONDS)
            return Answer(Outcome.FAILED, f"still running after {timeout:g} s")
        try:
            answer: Answer | None = ours.recv()
        except EOFError:
            answer = None
    child.join(timeout)
    status = child.exitcode or 0
    ending = f"ended by {signal.Signals(-status).name}" if status < 0 else f"exited with {status}"
    return answer or Answer(Outcome.FAILED, ending)


def _identity(nic: int) -> str:
    facts = {"name": Card(nic).name}
    for fact, path in IDENTITY_FILES.items():
        with suppress(OSError):
            facts[fact] = Path(path).read_text().strip()
    return json.dumps(facts)


def _run(probe: Probe, nic: int, disruptive: bool) -> Answer:
    if probe.disruptive and not disruptive:
        return Answer(Outcome.SKIPPED, "needs --disruptive")
    return isolated(lambda: probe.ask(Card(nic)), probe.timeout)


def _print_answer(name: str, answer: Answer) -> None:
    sys.stdout.write(f"{MARK}{json.dumps({'name': name, **asdict(answer)})}\n")
    sys.stdout.flush()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nic", default=0, type=int)
    parser.add_argument("--disruptive", action="store_true")
    arguments = parser.parse_args()

    identity = isolated(lambda: _identity(arguments.nic), TIMEOUT_SECONDS)
    _print_answer(IDENTITY, identity)
    if identity.outcome is Outcome.ANSWERED:
        for probe in PROBES:
            _print_answer(probe.name, _run(probe, arguments.nic, arguments.disruptive))


if __name__ == "__main__":
    main()
