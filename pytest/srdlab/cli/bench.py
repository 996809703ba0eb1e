"""srdlab bench."""

import shutil
import signal
import sys
from argparse import Namespace
from pathlib import Path

from tqdm import tqdm

import srdlab.bench.model_costs  # noqa: F401 (registers its measures)
from srdlab.bench import plot, table, trials
from srdlab.bench.measures import MEASURES, Measure
from srdlab.bench.record import Record, describe_machine
from srdlab.bench.runner import CONTENDERS, EFA, NEWER, SRD_RINGS, Runner
from srdlab.cli.output import output_path, refuse_overlap, write_json, write_output
from srdlab.cli.targets import lab_options
from srdlab.spec.config import libfabric_in
from srdlab.targets import factory
from srdlab.util import tables, values
from srdlab.util.errors import EXIT_FAILURE, SrdlabError, UsageError, located, say

CAVEAT = "These are host costs on a model, and no prediction for EFA hardware."
MAX_ROUNDS = 1000


def _runner(arguments: Namespace) -> Runner:
    runner = Runner(
        {**lab_options(arguments), "libfabric": arguments.libfabric}, arguments.env, arguments.newer_libfabric
    )
    if arguments.hosts and arguments.hosts.count(",") != 1:
        raise UsageError(f"the benchmarks need two hosts, as in --hosts gpu-1,gpu-2, and not '{arguments.hosts}'")
    if arguments.rounds is not None:
        with located("--rounds"):
            runner.rounds = values.integer(arguments.rounds, 1, MAX_ROUNDS)
    if arguments.contenders is not None:
        chosen = {values.choice("contender", name, CONTENDERS).name for name in arguments.contenders.split(",")}
        runner.excluded = CONTENDERS.keys() - chosen
    if runner.on_model and runner.newer_libfabric:
        libfabric_in(runner.newer_libfabric, "--newer-libfabric")
    if arguments.baseline is not None:
        runner.baseline = shutil.which(arguments.baseline)
        if not runner.baseline:
            raise UsageError(f"--baseline: '{arguments.baseline}' is no command; give another release's srdlab")
    return runner


def _begin(runner: Runner, words: list[str]) -> Record:
    """Describes the machines and each libfabric, and so fails on a bad host or build before any measure runs."""
    machines = [{"host": host.name, **host.call(describe_machine)} for host in factory.hosts(runner.options)]
    machines = machines or [describe_machine()]
    builds = (EFA, NEWER) if runner.newer_libfabric else (EFA,)
    versions = {each.name: trials.libfabric_version(runner, each) for each in builds}
    has_srd_rings = runner.newer_libfabric and SRD_RINGS.name not in runner.excluded
    if has_srd_rings and not trials.drives_rings(runner, SRD_RINGS):
        runner.unavailable[SRD_RINGS.name] = "goes through libefa with this card, rdma-core and --env"
    return Record(["srdlab", *words], str(runner.options["target"]), machines, versions)


def _heading(record: Record) -> list[str]:
    machines = [
        f"{each.get('host', 'the model')} on {each['cores']} cores of {each['cpu']}" for each in record.machines
    ]
    versions = ", ".join(f"{name} is libfabric {number}" for name, number in record.libfabric.items())
    return ["; ".join([*machines, versions]), *[CAVEAT] * factory.target_of({"target": record.target}).meets("model")]


def _run_measure(measure: Measure, runner: Runner, record: Record) -> None:
    print(f"\n{measure.name}: {measure.summary}", flush=True)
    if measure.needs_model and not runner.on_model:
        record.skipped[measure.name] = "needs the model"
        print("  skipped: needs the model")
        return
    rows = record.measures[measure.name] = []
    with tqdm(bar_format="  {elapsed} {desc}", leave=False, disable=None) as progress:
        runner.on_trial = progress.set_description_str
        for row in measure.run(runner):
            rows.append(row)
    print(table.as_text(rows), flush=True)


def _write(record: Record, json_path: Path | None, markdown_path: Path | None, plot_path: Path | None) -> None:
    if json_path:
        write_json("results", json_path, record.as_json())
    if markdown_path:
        remarks = [*_heading(record), *[f"The run was cut short: {record.cut_short}."] * bool(record.cut_short)]
        write_output("table", markdown_path, "\n\n".join([*remarks, table.as_markdown(record.measures)]))
    sweeps = {MEASURES[name].summary: [row for row in rows if row.size] for name, rows in record.measures.items()}
    sweeps = {title: rows for title, rows in sweeps.items() if rows and rows[0].samples}
    if plot_path and sweeps:
        write_output("plot", plot_path, plot.as_svg(sweeps, _heading(record)[-1]))
    elif plot_path:
        say("no sweep has figures, so there is no plot")


def main(arguments: Namespace) -> int:
    if arguments.list:
        print(
            tables.aligned((each.name, each.summary + " (model only)" * each.needs_model) for each in MEASURES.values())
        )
        return 0
    measures = list(dict.fromkeys(values.choice("measure", name, MEASURES) for name in arguments.names or MEASURES))
    outputs = [output_path(f"--{name}", getattr(arguments, name)) for name in ("json", "markdown", "plot")]
    refuse_overlap(outputs, [arguments.device or ""])
    if arguments.plot and not any(each.name.startswith("sweep") for each in measures):
        raise UsageError("--plot needs a sweep among the measures, such as sweep-messages")
    runner = _runner(arguments)
    record = _begin(runner, arguments.words)

    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    print(*_heading(record), sep="\n")
    try:
        for measure in measures:
            _run_measure(measure, runner, record)
    except BaseException as error:
        record.cut_short = str(error) if isinstance(error, SrdlabError) else "interrupted"
        raise
    finally:
        _write(record, *outputs)

    rows = [row for rows in record.measures.values() for row in rows]
    print(f"\n{table.goal_summary(rows)}")
    if runner.failures:
        raise SrdlabError(f"{' and '.join(dict.fromkeys(runner.failures))} failed; see above")
    if not any(row.samples for row in rows):
        say("everything was skipped, so nothing has been measured")
        return EXIT_FAILURE
    return 0
