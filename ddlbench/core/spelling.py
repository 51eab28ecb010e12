"""Parsers of values as people type them. Each raises ValueError with the reason if it cannot."""

import math
import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from ddlbench.core import paths
from ddlbench.core.errors import unknown

Number = TypeVar("Number", int, float)
#: The folder that relative paths start from while a study file is being read.
BASE: ContextVar[Path | None] = ContextVar("BASE", default=None)
_NUMBER = re.compile(r"([-+]?[\d_]*\.?[\d_]*(?:e[-+]?\d+)?)\s*([a-z%]*)")
#: Matching `_NUMBER` takes time in proportion to the square of the length. The largest float has
#: 309 digits, so every number that was accepted can be written out and read back.
_LONGEST_NUMBER = 400
_THOUSANDS = re.compile(r"[1-9]\d{0,2}(,\d{3})+")
_BYTES_PER_UNIT = {
    "b": 1,
    "k": 2**10,
    "kib": 2**10,
    "kb": 10**3,
    "m": 2**20,
    "mib": 2**20,
    "mb": 10**6,
    "g": 2**30,
    "gib": 2**30,
    "gb": 10**9,
    "t": 2**40,
    "tib": 2**40,
    "tb": 10**12,
}
_SECONDS_PER_UNIT = {
    **dict.fromkeys(["s", "sec", "seconds"], 1),
    **dict.fromkeys(["m", "min", "minutes"], 60),
    **dict.fromkeys(["h", "hour", "hours"], 3600),
    **dict.fromkeys(["d", "day", "days"], 86400),
}


def is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and value.strip().lower() in ("", "null", "~"))


def text(value: Any) -> str:
    if isinstance(value, dict | list | tuple):
        raise ValueError(f"takes one value, not {value}")
    paths.check_is_utf8(str(value))
    return str(value).strip()


def number(value: Any, units: Mapping[str, float] | None = None) -> float:
    """A number, which may end in one of these units. They map to the factor that they stand for."""
    typed = text(value).lower().replace("\N{MINUS SIGN}", "-")
    if len(typed) > _LONGEST_NUMBER:
        raise ValueError(f'"{typed[:20]}..." is too long to be a number')
    has_thousands_separators = re.fullmatch(r"[1-9]\d{0,2}([,\s']\d{3})+", typed)
    if has_thousands_separators:
        typed = re.sub(r"\D", "", typed)
    factors = {"": 1, **(units or {})}
    parts = _NUMBER.fullmatch(typed)
    try:
        result = float(parts[1]) * factors[parts[2]] if parts else math.nan
    except (ValueError, KeyError):
        result = math.nan
    if not math.isfinite(result):
        hint = "; write decimals with a point" if re.fullmatch(r"\d+,\d+.*", typed) else ""
        raise ValueError(f'"{value}" is not a number{hint}')
    return result


def integer(value: Any) -> int:
    # This may be the end of "1,024" in a list, and papermill would read it as octal.
    if re.fullmatch(r"0\d+", text(value)):
        raise ValueError(f'"{value}" is ambiguous; write numbers without commas or leading zeros')
    if re.fullmatch(r"[1-9]\d{0,2}\.\d00", text(value)):
        raise ValueError(f'"{value}" is ambiguous; write thousands without a point')
    result = number(value, {"k": 1000})
    if result != round(result):
        raise ValueError(f'"{value}" is not a whole number')
    return round(result)


def decimal(value: Any) -> float:
    if re.fullmatch(r"0\d+", text(value)):
        raise ValueError(f'"{value}" is ambiguous; write decimals with a point, not a comma')
    return round(number(value, {"%": 0.01}), 15)


def bounded(
    parse: Callable[[Any], Number],
    *,
    at_least: float = -math.inf,
    above: float = -math.inf,
    at_most: float = math.inf,
    below: float = math.inf,
) -> Callable[[Any], Number]:
    """A parser that also refuses numbers outside these bounds."""

    def parse_within_bounds(value: Any) -> Number:
        result = parse(value)
        if result < at_least:
            raise ValueError(f"must be greater than or equal to {at_least}, not {result}")
        if result <= above:
            raise ValueError(f"must be greater than {above}, not {result}")
        if result > at_most:
            raise ValueError(f"must be less than or equal to {at_most}, not {result}")
        if result >= below:
            raise ValueError(f"must be less than {below}, not {result}")
        return result

    return parse_within_bounds


def whole_number(**bounds: float) -> Callable[[Any], int]:
    """A parser of whole numbers. It takes the same bounds as `bounded`."""
    return bounded(integer, **bounds)


def decimal_number(**bounds: float) -> Callable[[Any], float]:
    """A parser of decimal numbers. It takes the same bounds as `bounded`."""
    return bounded(lambda value: float(decimal(value)), **bounds)


def seconds(value: Any) -> float:
    """A duration such as 90s, 10min or 2h, or with colons as in Slurm. A bare number is seconds."""
    if match := re.fullmatch(r"(?:(?:(\d+)-)?(\d+):)?(\d+):(\d\d)", text(value)):
        days, hours, minutes, rest = (float(part or 0) for part in match.groups())
        return ((days * 24 + hours) * 60 + minutes) * 60 + rest
    return number(value, _SECONDS_PER_UNIT)


def as_duration(count: float) -> str:
    """Seconds in a form that `seconds` reads, as in "90 s", "12.5 min" or "20 h"."""
    if count < 120:
        return f"{count:.3g} s"
    return f"{count / 60:.3g} min" if count < 7200 else f"{round(count / 3600, 1):g} h"


def size(value: Any) -> int:
    """Bytes. 1G and 1GiB are binary, as in Slurm, and 1GB is decimal."""
    return round(number(value, _BYTES_PER_UNIT))


def bandwidth(value: Any) -> float:
    """Bytes per second. Only the case tells Gb from GB, so "gb" and a bare number are refused."""
    spelt_out = r"(?i:([kmgt])(bits?|bytes?|be))"  # As in 25Gbit, 3gbytes or 10GbE.
    abbreviated = r"([kKMGT])([bB])"  # As in 25Gb or 3GB.
    lower_case_bits = r"([kmgt])(b)(?=ps)"  # As in 25gbps.
    pattern = rf"(.*\d)\s*(?:{spelt_out}|{abbreviated}|{lower_case_bits})(?:/s|/sec|ps)?"
    parts = re.fullmatch(pattern, text(value))
    if not parts:
        raise ValueError(f'"{value}" needs a clear unit, as in 25Gbit or 3GB/s')
    amount, prefix, unit = filter(None, parts.groups())
    rate = number(amount) * _BYTES_PER_UNIT[f"{prefix.lower()}b"]
    is_in_bytes = unit == "B" or unit.lower().startswith("byte")
    if not is_in_bytes:
        rate /= 8
    if rate < 1:
        raise ValueError(f'"{value}" is too little to carry anything')
    return rate


def boolean(value: Any) -> bool:
    typed = text(value).lower()
    if typed not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError(f'"{value}" is neither true nor false')
    return typed in ("true", "yes", "on", "1")


def squash(name: str) -> str:
    """ResNet-18, resnet_18 and resnet18 are one name."""
    return re.sub(r"[-_\s]", "", unicodedata.normalize("NFKC", name).lower())


def match(typed: str, names: Iterable[str]) -> str | None:
    """The one of these names that was meant, whatever its case, hyphens and underscores."""
    return next((name for name in names if squash(name) == squash(typed)), None)


@dataclass(frozen=True, eq=False)
class Choice:
    """A parser of one of these names. `kind` is what error messages call it."""

    kind: str
    names: Iterable[str]

    def __call__(self, value: Any) -> str:
        if name := match(text(value), self.names):
            return name
        raise ValueError(unknown(self.kind, text(value), self.names))


def choice(kind: str, names: Iterable[str]) -> Callable[[Any], str]:
    return Choice(kind, names)


def path(value: Any) -> Path:
    """An absolute path. Backslashes are taken for Windows' separators, unless a name has them."""
    start = BASE.get() or Path.cwd()
    typed = paths.expanded(text(value))
    # Unlike Path.exists, this does not raise an error for a very long name.
    if not os.path.exists(start / typed):  # noqa: PTH110
        typed = Path(str(typed).replace("\\", "/"))
    return paths.storable(start / typed)


def numbers(value: Any) -> list[Any]:
    """The items of a list of whole numbers, which may be one string: "1,2,4" or "1 2 4"."""
    if not isinstance(value, str):
        return items(value)
    typed = value.strip().strip("[]()")
    if _THOUSANDS.fullmatch(grouped := re.sub(r"\s", ",", typed)):
        parts = grouped.split(",")
        if any(part.startswith("0") for part in parts):
            return [typed]
        # Powers of two, as in 64,128, can only be a list of sizes.
        if any(int(part).bit_count() != 1 for part in parts):
            raise ValueError(
                f'"{value}" is ambiguous; write {"".join(parts)} or [{", ".join(parts)}]'
            )
    return [part for part in re.split(r"[,;\s]+", typed) if part]


def decimals(value: Any) -> list[Any]:
    """The items of a list of decimal numbers. A decimal comma is refused."""
    if isinstance(value, str) and re.fullmatch(r"\d+,\d+(e-?\d+)?\s*%?", value.strip().lower()):
        raise ValueError(f'"{value}" is ambiguous; write decimals with a point, and lists in [ ]')
    # YAML reads [0,01] as two items. Reading both first reports that, and not that 0 is too small.
    return [decimal(item) for item in items(value)]


def items(value: Any) -> list[Any]:
    """A list, one value, or a string of values with commas between them."""
    if isinstance(value, str) and re.search(r"[,;\[]", value) and not _is_one_path(value):
        parts = re.split("[,;]", value.strip().removeprefix("[").removesuffix("]"))
        return [part.strip().strip("'\"") for part in parts if part.strip()]
    if isinstance(value, str | dict) or not isinstance(value, Iterable):
        return [value]
    return [item for item in value if not is_blank(item)]


def _is_one_path(typed: str) -> bool:
    """Whether all of it names a file or a folder, or one function in a file."""
    file = re.sub(r":\w+$", "", typed.strip())
    return any(os.path.exists(path(name)) for name in (typed, file))  # noqa: PTH110
