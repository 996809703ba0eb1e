"""srdlab doctor."""

from argparse import Namespace

from srdlab.cli.targets import lab_options
from srdlab.doctor import hosts, model
from srdlab.doctor.findings import PROBLEM
from srdlab.util.errors import EXIT_FAILURE


def main(arguments: Namespace) -> int:
    options, healthy = lab_options(arguments), True
    findings = hosts.examine(options, arguments.libfabric) if arguments.hosts else model.examine(arguments.libfabric)
    for verdict, text in findings:
        print(f"{verdict:8}{text}", flush=True)
        healthy &= verdict != PROBLEM
    return 0 if healthy else EXIT_FAILURE
