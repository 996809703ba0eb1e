"""srd's fi_getinfo, compared with upstream's field by field, over generated versions and hints."""

import json
import random
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import pytest

from srdlab.libfabric.terms import Flag
from support import build, runtime

CONTEXT, MSG_PREFIX, ASYNC_IOV, RX_CQ_DATA, LOCAL_MR, CONTEXT2 = (1 << bit for bit in (59, 58, 57, 56, 55, 52))
MR_BASIC, MR_SCALABLE, MR_LOCAL, MR_ALLOCATED, MR_ENDPOINT, MR_HMEM = (1 << bit for bit in (0, 1, 2, 5, 9, 10))
MR_KEYS = 1 << 4 | MR_ALLOCATED | 1 << 6
SAS, RMA_WAW, ATOMIC_RAW, ATOMIC_ORDERS = 1 << 8, 1 << 35, 1 << 37, 15 << 36
RMA_CAPS = Flag.RMA | Flag.READ | Flag.WRITE | Flag.REMOTE_READ | Flag.REMOTE_WRITE
COMM = Flag.LOCAL_COMM | Flag.REMOTE_COMM
PROGRESS_AUTO, EP_DGRAM, EP_RDM = 1, 2, 3
VERSIONS = [(0, 0), (1, 0), (1, 4), (1, 5), (1, 9), (1, 17), (1, 18), (1, 20), (2, 0), (2, 1), (2, 5), (2, 6)]

KINDS = [Flag.MSG, Flag.TAGGED, Flag.RMA, Flag.ATOMIC]
MODIFIERS = [Flag.SEND, Flag.RECV, Flag.READ, Flag.WRITE, Flag.REMOTE_READ, Flag.REMOTE_WRITE, Flag.DIRECTED_RECV]
MODIFIERS += [Flag.MULTI_RECV, Flag.SOURCE, Flag.LOCAL_COMM, Flag.REMOTE_COMM, Flag.HMEM]
MODES = [0, CONTEXT, CONTEXT | CONTEXT2, CONTEXT2 | MSG_PREFIX, CONTEXT | CONTEXT2 | ASYNC_IOV | RX_CQ_DATA]
MODES += [CONTEXT2 | LOCAL_MR, CONTEXT2 | LOCAL_MR | MSG_PREFIX, 2**64 - 1]
MR_MODES = [0, MR_BASIC, MR_SCALABLE, MR_LOCAL, MR_LOCAL | MR_ALLOCATED, MR_ALLOCATED | MR_HMEM, MR_KEYS, 0xFFC]
MR_MODES += [MR_KEYS | MR_LOCAL, MR_KEYS | MR_ENDPOINT, MR_KEYS | MR_HMEM, MR_KEYS | MR_LOCAL | MR_HMEM]
ORDERS = [SAS, SAS | ATOMIC_ORDERS, ATOMIC_RAW, RMA_WAW]
COUNTS, SIZES = [1, 2, 3, 4, 5], [1, 32, 33, 4096, 4097, 8192, 2**20]
# A question has a few of these.
FURTHER_HINTS = {
    "caps": [Flag.MSG | Flag.FENCE, Flag.RMA | Flag.RMA_EVENT],
    "addr_format": range(1, 16),
    "src_addrlen": [16, 32],
    "dest_addrlen": [16, 32],
    "node": ["fe80::1", "no-such-card"],
    "flags": [Flag.SOURCE],
    "bus_id": [0, 0x4F, 0x55],
    **{f"{name}_attr": [0] for name in ("tx", "rx", "ep", "domain")},  # left out
    **{f"{side}_attr->mode": MODES for side in ("tx", "rx")},
    **{f"{side}_attr->msg_order": ORDERS for side in ("tx", "rx")},
    **{f"{side}_attr->comp_order": [0x1FF] for side in ("tx", "rx")},
    **{f"{side}_attr->size": SIZES for side in ("tx", "rx")},
    **{f"{side}_attr->iov_limit": COUNTS for side in ("tx", "rx")},
    "tx_attr->op_flags": [Flag.COMPLETION, Flag.INJECT, Flag.TRANSMIT_COMPLETE, Flag.DELIVERY_COMPLETE, Flag.FENCE],
    "tx_attr->inject_size": SIZES,
    "tx_attr->rma_iov_limit": COUNTS,
    "tx_attr->tclass": [0x201],
    "rx_attr->op_flags": [Flag.COMPLETION, Flag.MULTI_RECV],
    "ep_attr->type": [1, EP_DGRAM, EP_RDM],
    "ep_attr->protocol": range(1, 32),
    "ep_attr->protocol_version": COUNTS,
    "ep_attr->max_msg_size": [*SIZES, 2**30, 2**40],
    "ep_attr->mem_tag_format": [0xFFFF, 0x30FF00FF, 2**64 - 1],
    **{f"ep_attr->max_order_{order}_size": SIZES for order in ("raw", "war", "waw")},
    **{f"ep_attr->{name}": [1, 2, 2**64 - 1] for name in ("tx_ctx_cnt", "rx_ctx_cnt", "auth_key_size")},
    "domain_attr->name": ["no-such-domain"],
    "domain_attr->threading": COUNTS,
    "domain_attr->control_progress": [1, 2, 3],
    "domain_attr->data_progress": [1, 2, 3],
    "domain_attr->resource_mgmt": [1, 2],
    "domain_attr->av_type": [1, 2],
    "domain_attr->caps": [Flag.LOCAL_COMM, Flag.REMOTE_COMM, COMM, 1 << 53],
    **{f"domain_attr->{name}": [1, 4, 8, 9] for name in ("mr_key_size", "cq_data_size", "mr_iov_limit")},
    **{f"domain_attr->{name}_cnt": [1, 200, 2**30] for name in ("cq", "ep", "tx_ctx", "rx_ctx", "cntr", "mr")},
    **{f"domain_attr->max_ep_{name}_ctx": [1, 2] for name in ("tx", "rx", "stx", "srx")},
    **{f"domain_attr->{name}": [1] for name in ("max_err_data", "max_ep_auth_key", "max_group_id", "auth_key_size")},
}
# Of the members of fi_domain_attr that API 1.0 does not have.
FIRST_VERSIONS = {
    f"domain_attr->{name}": 0x10005
    for name in ("caps", "cntr_cnt", "mr_iov_limit", "auth_key_size", "max_err_data", "mr_cnt")
} | {"domain_attr->max_ep_auth_key": 0x10014, "domain_attr->max_group_id": 0x20000}


def some_of(chance, flags, rng):
    return sum(flag for flag in flags if rng.random() < chance)


def questions(count, newest):
    rng = random.Random(1)
    versions = [major << 16 | minor for major, minor in VERSIONS if (major, minor) <= newest]
    yield from ({"version": version, "no_hints": 1} for version in versions)
    yield from ({"version": version} for version in versions)
    for _ in range(count):
        kinds = rng.choice([0, Flag.MSG, Flag.MSG, Flag.MSG | Flag.RMA, some_of(0.5, KINDS, rng)])
        question = {
            "version": rng.choice(versions),
            "caps": int(kinds | some_of(rng.choice([0, 0.15]), MODIFIERS, rng)),
            "mode": rng.choice(MODES),
            "domain_attr->mr_mode": rng.choice(MR_MODES),
        }
        if rng.random() < 0.2:
            question["tx_attr->msg_order"] = question["rx_attr->msg_order"] = rng.choice(ORDERS)
        question |= {
            name: rng.choice(FURTHER_HINTS[name]) for name in rng.sample(list(FURTHER_HINTS), rng.randrange(4))
        }
        for side in ("tx", "rx"):
            if rng.random() < 0.15:
                question[f"{side}_attr->caps"] = question["caps"] & some_of(0.6, KINDS + MODIFIERS, rng)
        yield {
            name: value
            for name, value in question.items()
            if ("->" not in name or name.partition("->")[0] not in question)
            and question["version"] >= FIRST_VERSIONS.get(name, 0)
        }


@dataclass(frozen=True)
class Case:
    """One field of one path's answer to a question. The field is "result" if srd has no answer."""

    hints: Counter  # 0 for those that are not set
    left_out: set
    path: str
    field: str
    efa: int
    srd: int
    efa_result: dict

    def differs_by(self, bits):
        return not (self.efa ^ self.srd) & ~int(bits)


@dataclass(frozen=True)
class Difference:
    fields: str  # a regular expression
    applies: Callable[[Case], object]
    reason: str


DIFFERENCES = [
    # What srd lacks
    Difference(
        r"(.x_attr->)?mode|ep_attr->msg_prefix_size",
        lambda case: case.path == "rdm" and case.hints["mode"] & MSG_PREFIX and not case.srd,
        "srd has no use for a prefix on the rdm path, and does not take up the offer",
    ),
    Difference(
        r"(rx_attr->)?caps",
        lambda case: (
            case.differs_by(Flag.MULTI_RECV)
            and not (case.hints["caps"] | case.hints["rx_attr->caps"]) & Flag.MULTI_RECV
            and case.hints["domain_attr->mr_mode"] & MR_LOCAL
            and not case.efa_result["caps"] & (Flag.TAGGED | Flag.ATOMIC | Flag.DIRECTED_RECV)
        ),
        "FI_MULTI_RECV turns zero-copy receive off, so an endpoint that suits the latter must ask for it",
    ),
    Difference(
        r"(rx_attr->)?mode",
        lambda case: case.path == "direct" and case.differs_by(RX_CQ_DATA | LOCAL_MR) and case.efa & RX_CQ_DATA,
        "efa 2.6 can let a write with CQ data consume a receive; srd always uses unsolicited write receive",
    ),
    # What srd has besides
    Difference(
        r"rx_attr->size|tx_attr->rma_iov_limit|domain_attr->(cntr_cnt|max_err_data)",
        lambda case: case.srd > case.efa and (not case.hints[case.field] or case.field.startswith("domain")),
        "srd's limit is higher",
    ),
    Difference(
        r"tx_attr->tclass|domain_attr->(control_progress|mr_key_size|.x_ctx_cnt)",
        lambda case: case.srd == case.hints[case.field],
        "srd grants the hint, and efa ignores it",
    ),
    Difference(
        r"domain_attr->control_progress",
        lambda case: case.srd == case.hints["domain_attr->data_progress"],
        "it follows the progress that was asked for, as in efa 2.6",
    ),
    Difference(
        r"domain_attr->(threading|av_type)",
        lambda case: case.path == "dgram" and not case.hints[case.field],
        "srd's dgram path is thread-safe, and has FI_AV_TABLE, like its other paths",
    ),
    Difference(
        r"domain_attr->mr_key_size",
        lambda case: case.efa_result["caps"] & Flag.HMEM and case.srd == 8,
        "accelerator memory without P2P has keys that are not the card's",
    ),
    Difference(
        r"domain_attr->mr_mode",
        lambda case: case.hints["no_hints"] and not case.hints["version"] and case.srd == case.efa | MR_KEYS,
        "MPICH before 5.0.2 asks so, and its RMA fails with FI_MR_BASIC alone",
    ),
    # Where efa's answer is not true of efa either
    Difference(
        r".x_attr->op_flags",
        lambda case: case.field[:2] in case.left_out and not case.srd,
        "efa lists the flags that it supports, but these are defaults: every send would be FI_INJECT",
    ),
    Difference(
        r"mode",
        lambda case: case.path != "rdm" and case.srd == case.efa | LOCAL_MR and not case.hints["domain_attr->mr_mode"],
        "the path needs descriptors, which efa does not tell this caller",
    ),
    Difference(
        r"ep_attr->max_msg_size",
        lambda case: case.path == "direct" and not case.hints["caps"] and case.srd > case.efa,
        "the result has FI_RMA, for which the limit also holds",
    ),
    Difference(
        r"ep_attr->max_order_..._size",
        lambda case: not case.hints["caps"] and case.srd < case.efa == case.hints[case.field],
        "without caps, efa grants any size unchecked",
    ),
    Difference(
        r"result",
        lambda case: case.hints["ep_attr->max_msg_size"] > case.efa_result["ep_attr->max_msg_size"],
        "efa 2.1 answers with a smaller size than was asked for; 2.6 declines too",
    ),
    Difference(
        r"result",
        lambda case: any(
            case.hints[f"domain_attr->{name}"] > limit
            for name, limit in {"mr_key_size": 8, "tx_ctx_cnt": 1024, "rx_ctx_cnt": 1024, "max_group_id": 0}.items()
        ),
        "efa ignores these hints, and cannot meet them",
    ),
]


def ask(lab, program, provider, asked, folder, **env):
    """A list of results for each question, and the log."""
    source, answers = folder / "questions", folder / "answers"
    words = ([f"{name}={int(value) if isinstance(value, int) else value}" for name, value in q.items()] for q in asked)
    source.write_text("".join(" ".join(line) + "\n" for line in words))
    log = lab.run(["sh", "-c", f"exec {program} {provider} <{source} >{answers}"], env=env).output
    return [json.loads(line) for line in answers.read_text().splitlines()], log


def cases_of(question, efa_results, srd_results):
    hints = Counter(question)
    left_out = {name for name in ("tx", "rx", "ep", "domain") if f"{name}_attr" in question or hints["no_hints"]}
    srd_by_name = {(result["path"], result["domain_attr->name"]): result for result in srd_results}
    for efa in efa_results:
        srd = srd_by_name.get((efa["path"], efa["domain_attr->name"]))
        if not srd:
            yield Case(hints, left_out, efa["path"], "result", 1, 0, efa)
        for field in srd or ():
            if efa[field] != srd[field]:
                yield Case(hints, left_out, efa["path"], field, efa[field], srd[field], efa)


def compare(lab, program, folder, count, newest):
    asked = list(questions(count, newest))
    efa_answers, srd_answers = (ask(lab, program, provider, asked, folder)[0] for provider in ("efa", "srd"))
    unexplained = {}
    for question, efa, srd in zip(asked, efa_answers, srd_answers, strict=True):
        cases = list(cases_of(question, efa, srd))
        for case in cases:
            if not any(re.fullmatch(each.fields, case.field) and each.applies(case) for each in DIFFERENCES):
                unexplained.setdefault((case.field, case.path), f"efa {case.efa!r}, srd {case.srd!r} for {question}")
        # Programs take the first result.
        has_all = efa and not any(case.field == "result" for case in cases)
        if has_all and efa[0]["path"] not in ("dgram", srd[0]["path"]):
            unexplained.setdefault(("first", efa[0]["path"]), f"srd {srd[0]['path']} for {question}")
    assert not unexplained, "\n".join(f"{field} of {path}: {text}" for (field, path), text in unexplained.items())
    paths = Counter(result["path"] for results in efa_answers for result in results)
    assert min(paths[path] for path in ("direct", "rdm", "dgram")) > count / 50


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return build("getinfo_answers", tmp_path_factory.mktemp("getinfo"), "-lfabric")


def test_answers_are_upstreams(lab, program, tmp_path):
    compare(lab, program, tmp_path, 3000, (2, 1))


@pytest.mark.slow
@pytest.mark.parametrize("device", ["c5n", "p4d"])
def test_answers_are_upstreams_on_older_cards(lab, program, tmp_path, device):
    lab.configure(device=device, nics=2)
    compare(lab, program, tmp_path, 5000, (2, 1))


@pytest.mark.slow
@pytest.mark.versions
def test_answers_are_those_of_a_newer_release(lab, program, tmp_path):
    lab.configure(libfabric=runtime("libfabric-2.6"))
    compare(lab, program, tmp_path, 10000, (2, 6))
    assert lab.fabric.node(0).libfabric.startswith(str(runtime("libfabric-2.6")))


@pytest.mark.slow
def test_answers_are_upstreams_with_an_accelerator(lab, program, tmp_path):
    lab.configure(accel=1)
    compare(lab, program, tmp_path, 10000, (2, 1))


@pytest.mark.parametrize("level", ["warn", "info"])
def test_each_refusal_is_logged_with_its_reason(lab, program, tmp_path, level):
    reasons = {
        "tx_attr->inject_size is 9000, and may be at most 4096": {"tx_attr->inject_size": 9000},
        "caps asks for FI_FENCE": {"caps": Flag.MSG | Flag.FENCE},
        "domain_attr->mr_mode lacks FI_MR_VIRT_ADDR, FI_MR_PROV_KEY": {
            "caps": Flag.RMA,
            "domain_attr->mr_mode": MR_ALLOCATED,
        },
        "domain_attr->name is elsewhere": {"domain_attr->name": "elsewhere"},
        "domain_attr->progress is FI_PROGRESS_AUTO": {"domain_attr->data_progress": PROGRESS_AUTO},
        "the node is no GID": {"node": "no-such-card"},
    }
    asked = [{"version": 0x20001, "fabric_attr->prov_name": "srd", **hints} for hints in [*reasons.values(), {}]]
    answers, log = ask(lab, program, "srd", asked, tmp_path, FI_LOG_LEVEL=level)
    assert list(map(bool, answers)) == [False] * len(reasons) + [True]
    lines = re.findall(r"::srd:core:.* not offering (?:\S+-rdm of srd|anything): (.*)", log)
    assert [line[: len(reason)] for line, reason in zip(lines, reasons, strict=True)] == list(reasons)


def test_open_fabrics_and_domains_are_returned(lab, tmp_path):
    assert "all hold" in lab.run([build("getinfo_open", tmp_path, "-lfabric")]).output
