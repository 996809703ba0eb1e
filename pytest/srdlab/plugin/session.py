"""The pytest plugin's work: making each test's lab, and adding to the test's report."""

import re
import zlib
from collections.abc import Mapping
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pytest

from srdlab.lab import Lab
from srdlab.targets.testbed import HostLost
from srdlab.util.errors import SrdlabError, Unavailable, UsageError

TRACE_SIZE = "16M"
MAX_NAME_LENGTH = 120
_TRACES = pytest.StashKey[Path]()


def lab_for(item: pytest.Item, given: Mapping[str, Any], traces: Path) -> Lab:
    try:
        lab = _marked_lab(item, given)
    except UsageError as error:
        raise pytest.fail.Exception(f"a marker of {item.name}: {error}", pytrace=False) from None
    item.stash[_TRACES] = traces
    return lab


def _marked_lab(item: pytest.Item, given: Mapping[str, Any]) -> Lab:
    options: dict[str, Any] = {"trace_size": TRACE_SIZE, **given}
    for marker in reversed(list(item.iter_markers("srdlab"))):
        if marker.args:
            raise UsageError(f"the srdlab marker takes only named options, such as device='p5', and not {marker.args}")
        options |= marker.kwargs
    lab = Lab(**options)
    for marker in item.iter_markers("srdlab_needs"):
        lab.require(*marker.args)
    return lab


def _cut_traceback(error: UsageError) -> None:
    """The mistake is in the test, so its report ends where it called srdlab."""
    entry = error.__traceback__
    last_outside = None
    while entry:
        module = entry.tb_frame.f_globals.get("__name__", "")
        if not re.match(r"(srdlab(?!\.scenarios)|contextlib)\b", module):
            last_outside = entry
        entry = entry.tb_next
    if last_outside:
        last_outside.tb_next = None


def react_to(item: pytest.Item, error: Exception) -> None:
    __tracebackhide__ = True
    if isinstance(error, Unavailable):
        raise pytest.skip.Exception(str(error), _use_item_location=True) from None
    if isinstance(error, UsageError):
        _cut_traceback(error)
    if isinstance(error, HostLost):
        item.session.shouldfail = f"srdlab: {error}"


@cache
def _version() -> str:
    return version("srdlab")


def _properties(lab: Lab) -> dict[str, object]:
    testbed = lab.testbed
    nodes = range(testbed.nodes)
    properties: dict[str, object] = {"version": _version(), "seed": lab.seed, "target": lab.target}
    properties["devices"] = ",".join(str(testbed.identity(node)["device"]) for node in nodes)
    by_node = {each.node: each.granted for each in lab.pool.endpoints}
    if by_node:
        properties["providers"] = ",".join(by_node[node].provider for node in sorted(by_node))
        properties["libfabric"] = ",".join("{}.{}".format(*by_node[node].version) for node in sorted(by_node))
    elif any(loaded := [testbed.identity(node)["libfabric"] for node in nodes]):
        properties["libfabric"] = ",".join(path or "" for path in loaded)
    return properties


def _keep_trace(item: pytest.Item, lab: Lab) -> Path | None:
    name = re.sub(r"[^\w.-]+", "-", item.name)[:MAX_NAME_LENGTH].rstrip("-")
    path = item.stash[_TRACES] / f"{name}-{zlib.crc32(item.nodeid.encode()):08x}"
    path.parent.mkdir(parents=True, exist_ok=True)
    if lab.testbed.records_trace:
        lab.write_trace(path := path.with_name(f"{path.name}.pcapng"))
    elif diagram := lab.evidence.ladder():
        (path := path.with_name(f"{path.name}.txt")).write_text(diagram + "\n")
    else:
        return None
    return path


def annotate(item: pytest.Item, lab: Lab, report: pytest.TestReport) -> None:
    if lab.seed is None:
        return
    properties = _properties(lab)
    if report.failed:
        lines = [f"to repeat this test's fault decisions: --srdlab-seed {lab.seed}"]
        try:
            if trace := _keep_trace(item, lab):
                properties["trace"] = trace
                lines.append(f"its trace: {trace}")
        except (OSError, SrdlabError) as error:
            lines.append(f"its trace could not be kept: {error}")
        report.sections.append(("srdlab", "\n".join(lines)))
    item.user_properties += [(f"srdlab_{name}", str(value)) for name, value in properties.items()]
    report.user_properties = list(item.user_properties)
