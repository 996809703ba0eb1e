"""Reading the values that users write, from a command line, a TOML file or Python alike."""

import math
import re
from collections.abc import Mapping
from datetime import timedelta
from fractions import Fraction
from typing import TypeVar

from srdlab.util.errors import UsageError, unknown

T = TypeVar("T")
U64_MAX = 2**64 - 1
SIZE_UNITS = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30, "t": 2**40}
TIME_UNITS = {"ns": 1, "us": 10**3, "\N{MICRO SIGN}s": 10**3, "ms": 10**6, "s": 10**9, "min": 60 * 10**9}
# Python refuses to convert numbers of thousands of digits, to text or from it.
MAX_DIGITS = 100
DIGITS = rf"\d{{1,{MAX_DIGITS}}}"
NUMBER = rf"({DIGITS}(?:\.{DIGITS})?|\.{DIGITS})\s*"


def fold(value: object) -> str:
    return str(value).strip().lower()


def choice(what: str, value: object, choices: Mapping[str, T]) -> T:
    """Looks a word up whatever its letter case, with - and _ alike."""
    wanted = fold(value).replace("_", "-")
    for name, meaning in choices.items():
        if name.lower().replace("_", "-") == wanted:
            return meaning
    raise unknown(what, str(value).strip(), choices)


def integer(value: object, low: int = 0, high: int = U64_MAX) -> int:
    text = fold(value)
    if len(text) > MAX_DIGITS:
        raise UsageError(f"'{text[:20]}...' is too long for a number from {low} to {high}")
    try:
        number = int(text, 16 if text.startswith("0x") else 10)
    except ValueError:
        raise UsageError(f"'{value}' is not a whole number") from None
    if not low <= number <= high:
        raise UsageError(f"{number} is out of range; it must be from {low} to {high}")
    return number


def size(value: object, low: int = 0, high: int = U64_MAX) -> int:
    """A number with an optional K, M, G or T, which are powers of 1024 however they are spelled."""
    text = fold(value)
    if text.startswith("0x"):
        return integer(text, low, high)
    match = re.fullmatch(NUMBER + r"(?:([kmgt])i?)?b?", text)
    amount = Fraction(match[1]) * SIZE_UNITS[match[2] or ""] if match else None
    if amount is None or amount.denominator != 1:
        raise UsageError(f"'{value}' is not a whole number such as 4096, 64K or 2M")
    return integer(amount, low, high)


def size_range(value: object) -> tuple[int, int]:
    """LO..HI with either end optional, or one exact size."""
    low, dots, high = fold(value).partition("..")
    if not dots:
        return size(value), size(value)
    bounds = size(low) if low.strip() else 0, size(high) if high.strip() else U64_MAX
    if bounds[0] > bounds[1]:
        raise UsageError(f"the range '{value}' is empty; put the smaller size first")
    return bounds


def duration_ns(value: object) -> int:
    if isinstance(value, timedelta):
        value = f"{value.total_seconds():f}s"
    match = re.fullmatch(NUMBER + r"(\D+)", fold(value))
    if not match:
        raise UsageError(f"'{value}' is not a time with a unit, such as 200us, 5ms or 2s")
    nanoseconds = round(Fraction(match[1]) * choice("unit of time", match[2], TIME_UNITS))
    if not 0 < nanoseconds < 2**56:
        raise UsageError(f"'{value}' is out of range; a time must be from 1ns to two years")
    return nanoseconds


def seconds(value: object) -> float:
    """A time in which a bare number means seconds."""
    return duration_ns(f"{value}s" if re.fullmatch(r"[-+\d.]+", fold(value)) else value) / 1e9


def boolean(value: object) -> bool:
    text = fold(value)
    if text not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise UsageError(f"'{value}' is not a switch; use 1 or 0")
    return text in ("1", "true", "yes", "on")


def probability(value: object) -> float:
    text = fold(value)
    try:
        number = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        number = math.nan
    if not 0 <= number <= 1:
        raise UsageError(f"'{value}' is not a probability from 0 to 1")
    return number


def show_size(amount: int) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if amount >= 10 * scale or (amount >= scale and amount % scale == 0):
            return f"{amount / scale:.4g} {unit}"
    return f"{amount} B"


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}{'es' if noun.endswith(('s', 'ch')) else 's'}"
