"""Checking a lab's options and hosts once, before any test needs them."""

import contextlib
import os
from pathlib import Path

from srdlab._control import lib
from srdlab.lab import Lab
from srdlab.spec import expected
from srdlab.spec.config import Config, spread
from srdlab.spec.faults import Fault
from srdlab.targets import factory
from srdlab.targets.options import Options, refuse_foreign
from srdlab.util.errors import SrdlabError, UsageError, last_line

PROBE = "from srdlab.libfabric.domain import check_provider; import sys; check_provider(sys.argv[1])"


def check_provider(lab: Lab, node: int, provider: str) -> None:
    result = lab.run([lab.python, "-P", "-c", PROBE, provider], node, check=False)
    if result.status:
        why = last_line(result.output, f"loading libfabric ended with status {result.status}")
        raise SrdlabError(f"{lab.testbed.identity(node)['hostname']}: {why.rpartition('SrdlabError: ')[2]}")


def check_expected(path: Path | None, updates: bool) -> None:
    if updates and not path:
        raise UsageError(
            "to update the expected failures, name a file of your own with --expected (pytest: --srdlab-expected)"
        )
    if path and updates and not os.access(path.resolve().parent, os.W_OK):
        raise UsageError(f"cannot update {path}: its folder is missing, or not writable")
    if path and (path.exists() or not updates):
        expected.load(path)


def check(options: Options) -> None:
    target, lab = factory.target_of(options), Lab(**options)
    refuse_foreign(target.target, options)
    if options.get("one_node"):
        if options.get("provider", target.default_provider) != "srd":
            raise UsageError("one-node needs the provider srd, whose statistics count what the card does not see")
        if options.get("common_faults"):
            raise UsageError("one-node does not go with a fault for every test, since the card carries no traffic")
    nodes = fixed_nodes = target.fixed_nodes(options)
    if nodes is None:
        lists = [str(options.get(name, "")) for name in ("device", "libfabric", "provider")]
        nodes = max(2, *(text.count(",") + 1 for text in lists))
        # Common variables and faults may name nodes and cards that only some tests have, so only their form is checked.
        Config(nodes=lib.SRDLAB_MAX_NODES, env=options.get("common_env", ()))
        for spec in options.get("common_faults", ()):
            Fault(spec)
        lab.configure(common_env=(), common_faults=())
    lab.configure(nodes=nodes)
    spread("--provider", options.get("provider"), nodes)
    with contextlib.closing(lab):
        for node in range(lab.testbed.nodes):
            if fixed_nodes or "provider" in options:
                check_provider(lab, node, lab.provider(node))
