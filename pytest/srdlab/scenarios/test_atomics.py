"""Atomic operations, which are always emulated, against Python's arithmetic."""

import operator
import struct

import pytest

from srdlab.libfabric.terms import Flag
from srdlab.scenarios.protocols import either_completion
from srdlab.scenarios.steps import slices

CODES = {
    **{
        "int8": "b",
        "uint8": "B",
        "int16": "h",
        "uint16": "H",
        "int32": "i",
        "uint32": "I",
        "int64": "q",
        "uint64": "Q",
    },
    **{"float": "f", "double": "d"},
}
ARITHMETIC = {
    "min": min,
    "max": max,
    "sum": operator.add,
    "prod": operator.mul,
    "lor": lambda old, new: bool(old or new),
    "land": lambda old, new: bool(old and new),
    "lxor": lambda old, new: bool(old) != bool(new),
    "write": lambda old, new: new,
}
BITWISE = {"bor": operator.or_, "band": operator.and_, "bxor": operator.xor}
# Whether to swap, given the compared value and the old one.
CONDITIONS = {
    "cswap": operator.eq,
    "cswap_ne": operator.ne,
    "cswap_le": operator.le,
    "cswap_lt": operator.lt,
    "cswap_ge": operator.ge,
    "cswap_gt": operator.gt,
}


def samples(code):
    """Old values, operands and compared values. Where a type has a sign, a wrong one shows."""
    low = 3 if code.isupper() else -3
    return [0, 6, 5, low, 7, 0], [4, 0, 9, 2, 7, 0], [0, 7, 4, 1, 7, low]


def packed(endpoint, code, numbers):
    return endpoint.buffer(struct.pack(f"{len(numbers)}{code}", *numbers))


@pytest.mark.parametrize("datatype", CODES)
def test_every_operation_fetches_and_applies(lab, datatype):
    initiator, target = lab.endpoints(2)
    code = CODES[datatype]
    is_integer = code not in "fd"
    old, new, compared = samples(code)
    plain = ARITHMETIC | (BITWISE if is_integer else {}) | {"read": lambda old, new: old}
    conditional = {
        op: lambda old, new, other, swap=swap: new if swap(other, old) else old for op, swap in CONDITIONS.items()
    } | ({"mswap": lambda old, new, mask: new & mask | old & ~mask} if is_integer else {})

    for op, apply in (plain | conditional).items():
        remote, result = packed(target, code, old).register(), packed(initiator, code, [1] * len(old))
        compare = packed(initiator, code, compared) if op in conditional else ()
        (done,) = lab.wait(
            initiator.atomic(target, op, datatype, packed(initiator, code, new), remote, result, compare)
        )
        assert Flag.ATOMIC | Flag.READ in done.flags
        assert result.numbers(code) == old, op
        assert remote.numbers(code) == list(map(apply, old, new, *([compared] if op in conditional else []))), op
    assert lab.packets == {
        "FETCH_RTA": len(plain),
        "COMPARE_RTA": len(conditional),
        "ATOMRSP": len(plain | conditional),
    }


@either_completion
def test_operation_without_a_result(lab, flags):
    initiator, target = lab.endpoints(2)
    remote = packed(target, "q", [40, -1]).register()
    (done,) = lab.wait(initiator.atomic(target, "sum", "int64", packed(initiator, "q", [2, 2]), remote, flags=flags))
    assert Flag.ATOMIC | Flag.WRITE in done.flags
    if flags:
        assert remote.numbers("q") == [42, 1]
    lab.until(lambda: remote.numbers("q") == [42, 1], "the sum")
    assert lab.packets == ({"DC_WRITE_RTA": 1, "RECEIPT": 1} if flags else {"WRITE_RTA": 1})


def test_complex_product(lab):
    initiator, target = lab.endpoints(2)
    remote, result = packed(target, "f", [1, 2]).register(), initiator.buffer(8)
    lab.wait(initiator.atomic(target, "prod", "float_complex", packed(initiator, "f", [3, 4]), remote, result))
    assert (result.numbers("f"), remote.numbers("f")) == ([1, 2], [-5, 10])
    assert lab.packets == {"FETCH_RTA": 1, "ATOMRSP": 1}


def test_two_initiators_never_fetch_the_same_ticket(lab):
    first, target = lab.endpoints(2)
    second = first.sibling()
    lab.connect(second, target)
    counter, one, tickets = target.buffer(8).register(), packed(first, "Q", [1]), first.buffer(8 * 40)
    fetches = [
        (first, second)[index % 2].atomic(target, "sum", "uint64", one, counter, ticket)
        for index, ticket in enumerate(slices(tickets, 8))
    ]
    lab.wait(*fetches)
    assert sorted(tickets.numbers("Q")) == list(range(40))
    assert lab.packets == {"FETCH_RTA": 40, "ATOMRSP": 40}


@pytest.mark.parametrize("op", ["sum", "cswap"])
def test_several_remote_pieces(lab, op):
    initiator, target = lab.endpoints(2)
    if initiator.granted.rma_iov_limit < 2:
        pytest.skip(f"needs an rma_iov_limit of 2, and {initiator.granted.provider} offers 1")
    remotes = [packed(target, "Q", numbers).register() for numbers in ([1, 2], [3])]
    compare = packed(initiator, "Q", [1, 0, 3]) if op == "cswap" else ()
    operand, result = packed(initiator, "Q", [10, 20, 30]), initiator.buffer(24)
    lab.wait(initiator.atomic(target, op, "uint64", operand, remotes, result, compare))
    assert lab.packets["ATOMRSP"] >= 1
    assert result.numbers("Q") == [1, 2, 3]
    assert [each.numbers("Q") for each in remotes] == ([[10, 2], [30]] if op == "cswap" else [[11, 22], [33]])
