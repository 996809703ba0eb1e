"""srdlab conform.

The JSON report has these fields:

- `version`: 1.
- `target`: `model` or `hw`. `disruptive`: whether that flag was given. `cut_short`: why, if the host was lost.
- `card`: `name`, and `instance_type` and `driver` where the host has them.
- `base`: the name of the base profile.
- `profile`: for each key its `value`, `measured` and `remark`. Times are in nanoseconds.
- `questions[]`: `name`, `topic`, `question`, and a `verdict` of `same`, `differs`, `timing` or `open`. `card` and
  `model` each have an `outcome` (`answered`, `skipped` or `failed`), and as `value` the answer or the reason.
"""

import tempfile
from argparse import Namespace
from dataclasses import asdict
from pathlib import Path
from typing import Any

from srdlab._control import lib
from srdlab.cli.output import output_path, refuse_overlap, write_json, write_output
from srdlab.cli.targets import lab_options
from srdlab.conform import compare, results
from srdlab.conform.derive import Derived, derive
from srdlab.spec import profile
from srdlab.targets import factory
from srdlab.util import values
from srdlab.util.errors import SrdlabError, UsageError, located, say

REPORT_VERSION = 1


def _outputs(arguments: Namespace) -> tuple[Path | None, Path | None]:
    outputs = output_path("--output", arguments.output), output_path("--report", arguments.report)
    refuse_overlap(outputs, [arguments.device or ""])
    return outputs


def _probe_model(derived: Derived, disruptive: bool) -> results.Results:
    with tempfile.TemporaryDirectory(prefix="srdlab-conform-") as folder:
        path = Path(folder, "card.toml")
        write_output("profile", path, derived.text)
        # A busy host measures too low a packet rate, at which the model's packets would never pass each other.
        base = profile.load(derived.base).values
        wire = {"latency": f"{base['latency']}ns", "packet_rate": base["packet_rate"]}
        return results.collect({"target": "model", "device": path, "set": wire}, disruptive=disruptive)


def _report(derived: Derived, rows: list[compare.Row], disruptive: bool, cut_short: str | None) -> dict[str, Any]:
    return {
        "version": REPORT_VERSION,
        "target": "hw" if derived.on_hardware else "model",
        "disruptive": disruptive,
        "cut_short": cut_short,
        "card": derived.identity,
        "base": derived.base,
        "profile": {key: entry._asdict() for key, entry in derived.entries.items()},
        "questions": [
            {
                "name": row.probe.name,
                "topic": row.topic,
                "question": row.probe.question,
                "card": asdict(row.card),
                "model": asdict(row.model),
                "verdict": row.verdict,
            }
            for row in rows
        ],
    }


def main(arguments: Namespace) -> int:
    options = lab_options(arguments)
    on_hardware = factory.target_of(options).meets("hardware")
    if on_hardware and "," in arguments.hosts:
        raise UsageError(f"conform probes one card, so it takes one host, and not '{arguments.hosts}'")
    with located("--nic"):
        nic = values.integer(arguments.nic, high=values.U64_MAX if on_hardware else lib.SRDLAB_MAX_NICS - 1)
    profile_path, report_path = _outputs(arguments)

    card = results.collect(options, nic, arguments.disruptive)
    derived = derive(card, on_hardware)
    if not on_hardware:
        say("the card under test is the model's own, so this says nothing about hardware; see --hosts")
    # Save the profile first, so that a failure of the model cannot lose the card's answers.
    if profile_path:
        write_output("profile", profile_path, derived.text)
    else:
        print(derived.text)

    rows = compare.rows(card, _probe_model(derived, arguments.disruptive))
    if report_path:
        write_json("report", report_path, _report(derived, rows, arguments.disruptive, card.cut_short))
    print(compare.table(rows), flush=True)
    if card.cut_short:
        raise SrdlabError(f"{card.cut_short}; the results have only what its card answered before that")
    return 0
