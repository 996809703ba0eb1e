"""Every subcommand's options and examples."""

import argparse
from collections.abc import Callable
from typing import NamedTuple

from srdlab.cli.parser import SUBCOMMAND, Parser

EXAMPLES = {
    "": """
  srdlab demo
  srdlab run -- fi_info -p efa
  srdlab pair --fault chaos -- fi_rdm_tagged_pingpong -p efa -v""",
    "run": """
  srdlab run -- ibv_devinfo -v
  srdlab run --nodes 2 --ranks-per-node 2 --report report.json -- mpirun -n 4 ./allreduce
  srdlab run --instance p5en -- lstopo-no-graphics
  srdlab run --name mine --accel 1 -- bash

exit status: the program's (128 + a signal); 124 on timeout;
  125 if srdlab fails or --strict finds a warning; 2 for bad usage""",
    "pair": """
  srdlab pair -- fi_rdm_tagged_pingpong -p efa -v
  srdlab pair --fault mr-exhausted:node=0,size=2M..8M --trace nack.pcapng -- srdlab-transfer
  srdlab pair -- ib_send_bw -c SRD -x 0 -s 4096
  srdlab pair -- fi_dgram_pingpong -p efa -k
  srdlab pair --device p5,c5n -- ./server {port} ::: ./client {server} {port}

fabtests, fi_pingpong and perftest are given the port and the server's address. Other programs ask for them with
{port} and {server}.""",
    "on": """
  srdlab run -- sh -c 'srdlab on 1 -- hostname'
  srdlab on --name mine 1 -- ./decode""",
    "ctl": """
  srdlab ctl --name mine add hold:to=1,count=1
  srdlab ctl --name mine status
  srdlab ctl --name mine release""",
    "example": """
  srdlab example tutorial""",
    "completion": """
  eval "$(srdlab completion bash)\"""",
    "trace": """
  srdlab trace nack.pcapng
  srdlab trace --pkt 'READ_NACK,LONG*' --node 0 nack.pcapng
  srdlab trace --svg nack.svg nack.pcapng
  srdlab trace --dissector > srdlab.lua && tshark -X lua_script:srdlab.lua -r nack.pcapng""",
    "test": """
  srdlab test
  srdlab test read-nack av-paths --libfabric 2.6 --fault chaos
  srdlab test --target rxe read-nack
  srdlab test --target hw --hosts gpu-1,gpu-2 --junit results.xml
  srdlab test messages -- -x -v -k long

What follows -- goes to pytest.
exit status: 1 if a scenario fails; 125 if srdlab or a host fails, or all were skipped; 2 for bad usage""",
    "hunt": """
  srdlab hunt --provider srd --seeds 1000
  srdlab hunt --provider efa --libfabric 2.6 --time 600 --without truncation
  srdlab hunt --provider srd,efa --seed 17 --trace 17.pcapng
  srdlab hunt --provider efa --plan srdlab-findings/hang-17.toml
  srdlab hunt --libfabric pull-request/ --against main/ --time 600 --json seeds.json
  srdlab hunt --nodes 4 --time 600 -- mpiexec -n 4 ./allreduce
  srdlab hunt --fault kill:node=1,p=0.01 -- ./server {port} ::: ./client {server} {port}

With -- CMD it hunts in that program. The options from --pair on need a CMD, but for --libfabric and --env.
exit status: 1 if there is a finding; 125 if srdlab fails, or --signature's text is not in it; 2 for bad usage""",
    "conform": """
  srdlab conform --hosts gpu-1 --output card.toml
  srdlab conform --device p4d

exit status: 0 even if answers differ; 125 if the card cannot be opened, or its host is lost; 2 for bad usage""",
    "doctor": """
  srdlab doctor
  srdlab doctor --hosts gpu-1,gpu-2 --libfabric /opt/amazon/efa

exit status: 125 if there is a problem; 2 for bad usage""",
    "bench": """
  srdlab bench --list
  srdlab bench latency rate --rounds 11
  srdlab bench --newer-libfabric 2.6 --json bench.json --plot bench.svg
  srdlab bench --hosts gpu-1,gpu-2 --libfabric /opt/amazon/efa

exit status: 0 even if goals are missed; 125 if a contender or a host fails, or all was skipped; 2 for bad usage""",
    "list": """
  srdlab list faults
  srdlab list devices p5en
  srdlab list bugs truncated-read
  cc program.c $(srdlab list flags) -lfabric""",
}


def _add_libfabric(parser: Parser) -> None:
    summary = "the libfabric to load: a prefix, or a release such as 2.6; a comma list gives one for each node"
    parser.add_argument("--libfabric", metavar="DIR|N.N", help=summary)


def _add_provider(parser: Parser) -> None:
    summary = "the libfabric provider (efa); a comma list gives one for each node"
    parser.add_argument("--provider", metavar="P[,P]", help=summary)


def _add_env(parser: Parser, by_node: bool = True) -> None:
    form = "[NODE:]" * by_node + "NAME=VALUE"
    parser.add_argument("--env", action="append", default=[], metavar=form, help="set an environment variable")


def _add_allow(parser: Parser) -> None:
    summary = "excuse one kind of warning or misuse, such as no-traffic or buffer-changed"
    parser.add_argument("--allow", action="append", default=[], metavar="KIND", help=summary)


def _add_wire(parser: Parser) -> None:
    parser.add_argument("--wire", action="store_true", help="requests take the card's latency and rates, in no order")


def _add_program_options(parser: Parser) -> None:
    """Those of `run` that `hunt -- CMD` has too."""
    add = parser.add_argument
    add("--nodes", default=2, metavar="N", help="nodes on the fabric (2)")
    add("--ranks-per-node", metavar="N", help="fill each node with that many ranks before the next (1)")
    add("--nics", metavar="N", help="cards on each node (1)")
    add("--device", metavar="PROFILE|FILE", help="the card (p5en); a comma list gives one for each node")
    add("--instance", metavar="TYPE", help="p5 or p5en: all its cards and accelerators, PCI switches and NUMA nodes")
    add("--set", action="append", default=[], metavar="[NODE:]KEY=VALUE", help="change one value of the profile")
    add("--accel", metavar="N", help="model accelerators on each node (0)")
    _add_wire(parser)
    _add_libfabric(parser)
    add("--srd-as-efa", action="store_true", help="a program that asks for the provider efa gets srd")
    _add_env(parser)
    add("--fault", action="append", default=[], metavar="SPEC", help="KIND[:key=value,...]; see 'srdlab list faults'")
    add("--faults", action="append", default=[], metavar="FILE", help="a TOML file of faults, or a ready one's name")
    add("--deterministic", action="store_true", help="one thread at a time, on a virtual clock: a seed repeats the run")
    add("--switches", metavar="FIRST..LAST|none", help="make only these of a deterministic seed's thread switches")
    add("--timeout", metavar="SECONDS", help="then print the hang report (as SIGUSR1 does), and exit with 124")
    add("--trace-size", default="128M", metavar="SIZE", help="the largest size of the trace (128M)")
    add("--report", metavar="FILE", help="write counters, packet counts, faults and misuse as JSON")
    add("--ssh-stand-in", action="store_true", help="make 'ssh srdlab-nodeN CMD' run CMD on node N")
    add("--strict", action="store_true", help="fail on any warning, such as no traffic, an unfired fault or misuse")
    _add_allow(parser)


def _add_run_options(parser: Parser) -> None:
    _add_program_options(parser)
    add = parser.add_argument
    add("--seed", metavar="N", help="for random faults, --wire and --deterministic (a new one each run)")
    add("--self-check", action="store_true", help="run a deterministic seed twice, and show the first difference")
    add("--stop-at", metavar="ROW|failure", help="stop a deterministic run there, and start gdb")
    add("--gdb-node", metavar="N", help="give gdb this node's process, and not the one that stopped the run")
    add("--trace", metavar="FILE", help="record packets, commands and faults as pcapng")
    add("--name", help="lets 'srdlab ctl --name' and 'srdlab on --name' find this run, given the same TMPDIR")


def _add_target_options(parser: Parser, targets: tuple[str, ...] = ("model", "rxe", "hw")) -> None:
    add = parser.add_argument
    add("--target", choices=targets, help="what to run on (the model; with --hosts, hardware)")
    add("--hosts", metavar="A,B", help="the hosts with the cards, as ssh knows them; 'localhost' needs no ssh")
    _add_ssh_options(parser)


def _add_ssh_options(parser: Parser) -> None:
    add = parser.add_argument
    add("--ssh-command", metavar="COMMAND", help="how to reach them (ssh)")
    add("--python", metavar="PATH", help="their Python that has srdlab (the path of this one)")


def _add_test(test: Parser) -> None:
    add = test.add_argument
    add("names", nargs="*", metavar="NAME", help="a group or a scenario; see 'srdlab list scenarios' (all)")
    _add_provider(test)
    _add_target_options(test)
    add("--device", metavar="PROFILE|FILE", help="the model's card (p5en); a comma list gives one for each node")
    _add_wire(test)
    _add_libfabric(test)
    _add_env(test)
    add("--fault", action="append", default=[], metavar="SPEC", help="in force in every scenario, such as chaos")
    add("--seed", metavar="N", help="for random faults and data (a new one for each scenario)")
    _add_allow(test)
    add("--expected", metavar="FILE", help="the failures to expect (those of efa that come with srdlab)")
    add("--update-expected", action="store_true", help="add new failures to that file, and take out fixed ones")
    add("--one-node", action="store_true", help="put all endpoints on one node, to judge srd's local transport")
    add("--no-tap", action="store_true", help="on hardware, put nothing between libfabric and the card")
    add("--all", action="store_true", help="also run the slow cases")
    add("--jobs", metavar="N", help="scenarios at a time, with pytest-xdist (on the model, one for each core)")
    add("--junit", metavar="FILE", help="write the results as JUnit XML")
    add("--traces", metavar="DIR", help="where the traces of failures go (pytest's temporary folder)")
    test.set_defaults(passes_on=[])


def _add_hunt(hunt: Parser) -> None:
    add = hunt.add_argument
    _add_provider(hunt)
    add_exclusive = hunt.exclusive_options()
    add_exclusive("--seeds", metavar="N", help="try N seeds (200; with --time, no limit)")
    add_exclusive("--seed", metavar="S", help="try only this seed")
    add_exclusive("--plan", metavar="FILE", help="replay a stored plan, or a known bug's; see 'srdlab list bugs'")
    add("--first", metavar="S", help="the seed that --seeds starts from (0)")
    add("--time", metavar="SECONDS", help="start no more seeds after that long")
    add("--without", action="append", default=[], metavar="FEATURE[,...]", help="see 'srdlab list features'")
    add("--one-node", action="store_true", help="put all endpoints on one node, to test srd's local transport")
    add("--against", metavar="DIR|N.N", help="fail only for what passes with that libfabric, the base")
    add("--fail-fast", action="store_true", help="stop at the first finding")
    add("--signature", metavar="TEXT", help="look only for a finding with that text in its signature, to bisect")
    add("--jobs", metavar="N", help="seeds at a time on each host (one for each core)")
    add("--hosts", metavar="A,B", help="spread the seeds over these hosts, as ssh knows them; they need no card")
    _add_ssh_options(hunt)
    add("--json", metavar="FILE", help="write each seed's result there, while the hunt runs")
    add("--resilient", action="store_true", help="hold any provider to what srd promises after a disruption")
    add("--no-shrink", action="store_true", help="report failing seeds as they are")
    add("--out", default="srdlab-findings", metavar="DIR", help="where reproducers go (srdlab-findings)")
    add("--trace", metavar="FILE", help="record the seed or plan; of several seeds, the first that fails, or the last")
    add(
        "--pair",
        action="store_true",
        help="CMD is a server and its client, as for 'srdlab pair'; :::, {port} or {server} implies it",
    )
    add("--no-faults", action="store_true", help="let the seeds of CMD choose only schedules")
    _add_program_options(hunt)
    hunt.set_defaults(command=[])


def _add_conform(conform: Parser) -> None:
    add = conform.add_argument
    _add_target_options(conform, ("model", "hw"))
    add("--device", metavar="PROFILE|FILE", help="without hardware, the model's card to probe (p5en)")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="change one value of that profile")
    add("--nic", default="0", metavar="N", help="which of the host's cards, in the order of their names (0)")
    add("--output", metavar="FILE", help="write the card's profile there, for --device (it is printed)")
    add("--report", metavar="FILE", help="write every question and both answers as JSON")
    add("--disruptive", action="store_true", help="also run the probes that could disturb the card's other users")


def _add_bench(bench: Parser) -> None:
    add = bench.add_argument
    add("names", nargs="*", metavar="NAME", help="a measure (all, which takes some minutes)")
    add("--list", action="store_true", help="list the measures")
    add("--rounds", metavar="N", help="how often each timing is taken (7; in a sweep, 5)")
    add(
        "--contenders", metavar="A,B", help="only these of srd, srd-rings, efa, newer, newer-libefa, baseline, tcp, shm"
    )
    add("--libfabric", metavar="DIR|N.N", help="the libfabric to load: a prefix, or a release such as 2.6")
    add("--newer-libfabric", metavar="DIR|N.N", help="a second one, for the contenders newer and srd-rings")
    add("--baseline", metavar="COMMAND", help="another release's srdlab, whose model `bandwidth` is compared with")
    _add_target_options(bench, ("model", "hw"))
    add("--device", metavar="PROFILE|FILE", help="the model's card (p5en)")
    _add_env(bench, by_node=False)
    add("--json", metavar="FILE", help="write every sample there, with the command and the machine")
    add("--markdown", metavar="FILE", help="write the goals there, with their figures, as a Markdown table")
    add("--plot", metavar="FILE", help="draw the sweeps over message size there, as SVG")


def _add_pair(pair: Parser) -> None:
    _add_run_options(pair)
    _add_target_options(pair)


def _add_on(on: Parser) -> None:
    on.add_argument("--name", help="join the run of that --name, from another terminal or a container")
    on.add_argument("node", metavar="NODE")


def _add_ctl(ctl: Parser) -> None:
    ctl.add_argument("--name", help="the run's --name; not needed inside it")
    ctl.add_argument(
        "action",
        choices=["add", "remove", "release", "status"],
        metavar="ACTION",
        help="add SPEC | remove ID | release | status",
    )
    ctl.add_argument("operand", nargs="?", metavar="SPEC|ID")


def _add_trace(trace: Parser) -> None:
    add = trace.add_argument
    add("file", nargs="?", metavar="FILE")
    add("--node", action="append", default=[], metavar="N[,N]", help="only what involves these nodes")
    add("--qp", action="append", default=[], metavar="[NODE:]QP[,...]", help="only what involves these QPs")
    add(
        "--pkt",
        action="append",
        default=[],
        metavar="TYPE[,TYPE]",
        help="only these packet types, or send, read, write; * is a wildcard",
    )
    add("--last", metavar="N", help="only the last N rows")
    add("--numbers", action="store_true", help="number the rows, for --stop-at")
    add("--no-fold", action="store_true", help="give every record a row; otherwise three or more alike share one")
    add("--no-commands", action="store_true", help="leave out control commands that succeeded")
    add("--svg", metavar="FILE", help="write the diagram there as SVG")
    add("--dissector", action="store_true", help="print the Wireshark dissector")


def _add_list(listing: Parser) -> None:
    categories = ["faults", "devices", "packets", "scenarios", "features", "bugs", "flags"]
    listing.add_argument("category", nargs="?", choices=categories, metavar="CATEGORY", help=" | ".join(categories))
    listing.add_argument(
        "name", nargs="?", metavar="NAME", help="after 'devices', a profile or its file; after 'bugs', a bug to explain"
    )


def _add_doctor(doctor: Parser) -> None:
    _add_target_options(doctor, ("model", "hw"))
    _add_libfabric(doctor)


def _add_example(example: Parser) -> None:
    example.add_argument("name", nargs="?", metavar="NAME", help="without it, the examples are listed")


def _add_completion(completion: Parser) -> None:
    completion.add_argument("shell", choices=["bash", "zsh"])


class Subcommand(NamedTuple):
    module: str  # in srdlab.cli
    summary: str
    add_arguments: Callable[[Parser], None] = lambda _: None
    synopsis: str | None = None  # only for a subcommand that runs a user's program


SUBCOMMANDS = {
    "run": Subcommand("launch", "run a command on node 0 of a fresh fabric", _add_run_options, "[OPTIONS] -- CMD..."),
    "pair": Subcommand(
        "launch", "run a server on node 0, then a client on node 1", _add_pair, "[OPTIONS] -- CMD... [::: CLIENT...]"
    ),
    "on": Subcommand("on", "run a command on a node of a live run", _add_on, "[--name NAME] NODE -- CMD..."),
    "ctl": Subcommand("ctl", "change the faults of a live run, or see what it is waiting for", _add_ctl),
    "trace": Subcommand("trace", "draw a recorded run as a ladder diagram", _add_trace),
    "test": Subcommand("test", "run the scenario suite on the model or on hardware", _add_test),
    "hunt": Subcommand("hunt", "search a provider, or with -- CMD any program, for bugs that replay", _add_hunt),
    "conform": Subcommand("conform", "probe a card, write its profile, and compare it with the model", _add_conform),
    "bench": Subcommand("bench", "measure the model and srd against their rivals, and against goals", _add_bench),
    "list": Subcommand("listing", "list fault kinds, device profiles, packet types, scenarios, and more", _add_list),
    "doctor": Subcommand("doctor", "check that this machine can run the model, or that hosts are ready", _add_doctor),
    "demo": Subcommand("demo", "show a READ NACK and an FI_MORE batch, and find a planted bug"),
    "example": Subcommand("example", "copy an example into a new folder here", _add_example),
    "completion": Subcommand("completion", "print a shell's completion script", _add_completion),
}


def build_parser(first_word: str = "") -> Parser:
    """If the command line's first word is a subcommand, the others are left out, which shortens the start-up."""
    root = Parser(
        prog="srdlab",
        description="Run, break and debug AWS EFA software without EFA hardware.",
        epilog="examples:" + EXAMPLES[""],
    )
    root.add_argument("--version", action="store_true", help="print srdlab's version")
    group = root.add_subparsers(dest="subcommand", metavar=SUBCOMMAND)

    for name in [first_word] if first_word in SUBCOMMANDS else SUBCOMMANDS:
        module, summary, add_arguments, synopsis = SUBCOMMANDS[name]
        epilog = "examples:" + EXAMPLES[name] if name in EXAMPLES else None
        usage = synopsis and f"srdlab {name} {synopsis}"
        parser = root.subcommands[name] = group.add_parser(
            name, help=summary, description=summary, epilog=epilog, usage=usage
        )
        parser.set_defaults(module=module, takes_command=bool(synopsis))
        add_arguments(parser)
        if synopsis:
            parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return root
