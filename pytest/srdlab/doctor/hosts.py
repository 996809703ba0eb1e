"""Whether some hosts are ready for a run on their cards: each by itself, and then each with the first."""

import resource
from contextlib import closing
from itertools import product

from srdlab.doctor.findings import NOTE, OK, PROBLEM, Findings, guarded
from srdlab.lab import Lab
from srdlab.lab.preflight import check_provider
from srdlab.process import pairing
from srdlab.spec.config import spread
from srdlab.targets import factory
from srdlab.targets.options import Options, host_names
from srdlab.targets.testbed import HostLost
from srdlab.util.errors import EXIT_TIMEOUT, SrdlabError, UsageError, last_line
from srdlab.util.values import plural, show_size

TRANSFER_SECONDS = 30
REGISTERED_BYTES = 128 * 2**20  # the packet pools of one endpoint of libfabric's efa provider are of this order
# The statuses of a send that the other card never answered, and the probe's word for no completion at all.
UNANSWERED = ("status 13", "status 15", "silence")


def _probe(lab: Lab, node: int, *words: object) -> str:
    result = lab.run(
        [lab.python, "-P", "-m", "srdlab.doctor.card_probe", lab.card(node).name, *words], node, check=False
    )
    return last_line(result.output, f"the probe ended with status {result.status}")


def _locked_memory(lab: Lab, name: str) -> Findings:
    answer, size = _probe(lab, 0, "register", REGISTERED_BYTES), show_size(REGISTERED_BYTES)
    if answer in ("ENOMEM", "EPERM"):
        yield (
            PROBLEM,
            f"{name} cannot register {size} ({answer}). The usual cause is the limit on locked memory: make memlock "
            "unlimited in /etc/security/limits.d, or for a container with --ulimit memlock=-1",
        )
    else:
        yield (
            (OK, f"{name} can register {size}")
            if answer == "ok"
            else (PROBLEM, f"{name} cannot register {size}: {answer}")
        )


def _why_not_reached(lab: Lab, names: tuple[str, str]) -> Findings:
    """Asks the cards themselves, each way, since a security group has rules for each direction."""
    answers = set()
    for node, (sender, target) in enumerate((names, names[::-1])):
        answers.add(answer := _probe(lab, node, "reach", lab.card(1 - node).gid))
        if answer == "address EINVAL":
            yield (
                PROBLEM,
                f"{sender}'s card refuses the address of {target}'s (EINVAL). The usual cause is that the hosts are "
                "in different availability zones, which EFA's traffic cannot cross",
            )
        elif answer in UNANSWERED:
            yield (
                PROBLEM,
                f"{sender}'s card gets no answer from {target}'s ({answer}). The usual cause is the security group, "
                "which must allow all traffic from itself and to itself; a rule for 0.0.0.0/0 does not cover EFA",
            )
        elif answer != "ok":
            yield NOTE, f"{sender}'s card could not try to reach {target}'s: {answer}"
    if answers == {"ok"}:
        yield NOTE, f"the cards of {' and '.join(names)} reach each other, so the cause is in TCP or in the software"


def _cards(options: Options) -> Findings:
    (host,) = factory.hosts(options)
    cards = ", ".join(f"{card.name} ({card.device_id:#x})" for card in host.inventory.cards)
    yield OK, f"{host.name} runs this version of srdlab, and has {plural(len(host.inventory.cards), 'card')}: {cards}"
    for other in host.inventory.rejected:
        yield NOTE, f"{host.name} has an RDMA device that will not be used: {other}"
    limit = host.call(resource.getrlimit, resource.RLIMIT_MEMLOCK)[0]
    if limit != resource.RLIM_INFINITY:
        yield NOTE, f"{host.name} lets ssh's commands lock only {show_size(limit)}, so registering memory may fail"


def _software(options: Options, name: str) -> Findings:
    with closing(Lab(**options, nodes=1, tap=False)) as lab:
        yield from _locked_memory(lab, name)
        if lab.run("sh -c 'command -v fi_rdm_tagged_pingpong'", check=False).status:
            yield NOTE, f"{name} has no fabtests on its PATH, which some scenarios and most benchmarks need"
        for provider, if_absent in (("efa", PROBLEM), ("srd", NOTE)):
            try:
                check_provider(lab, 0, provider)
                yield OK, f"{name}'s libfabric finds a card with the {provider} provider"
            except HostLost:
                raise
            except SrdlabError as error:
                yield if_absent, str(error)


def _alone(options: Options, name: str) -> Findings:
    yield from _cards(options)
    yield from _software(options, name)


def _transfer(options: Options, server: str, client: str) -> Findings:
    with closing(Lab(**options, tap=False)) as lab:
        result = lab.pair("srdlab-transfer", timeout=TRANSFER_SECONDS, check=False)
        if not result.status and lab.counters(0).get("rx_pkts"):
            yield OK, f"the efa provider sends from {client} to {server}"
        elif not result.status:
            yield PROBLEM, f"a message went from {client} to {server}, but the card's counters do not show it"
        else:
            why = result.hang if result.status == EXIT_TIMEOUT else last_line(result.output)
            address = f"{lab.testbed.server_address()[0]}, ports {pairing.PORTS[0]} to {pairing.PORTS[-1]}"
            needs = f"it needs a way for the cards' packets, and for TCP to {address}"
            yield PROBLEM, f"the efa provider cannot send from {client} to {server} ({needs}): {why}"
            yield from _why_not_reached(lab, (server, client))


def examine(options: Options, libfabric: str | None) -> Findings:
    names, ready = host_names(options), {}
    for name in names:
        if names.count(name) > 1:
            raise UsageError(f"--hosts names {name} twice")
    for name, prefix in zip(names, spread("--libfabric", libfabric, len(names)), strict=True):
        verdicts = set()
        for verdict, text in guarded(_alone({**options, "hosts": [name], "libfabric": [prefix]}, name)):
            verdicts.add(verdict)
            yield verdict, text
        if PROBLEM not in verdicts:
            ready[name] = prefix
    for server, client in product(list(ready)[:1], list(ready)[1:]):
        both = {"hosts": [server, client], "libfabric": [ready[server], ready[client]]}
        yield from guarded(_transfer({**options, **both}, server, client))
    if len(ready) == 1:
        yield NOTE, "nothing was sent, since that takes a second host that is ready"
