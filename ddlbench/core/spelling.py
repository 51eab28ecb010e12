"""Values as people type them. Each function takes one spelling or raises ValueError."""

import math
import os
import re
import unicodedata
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeVar

from ddlbench.core.errors import unknown

Number = TypeVar("Number", int, float)
#: The folder that relative paths start from while a study file is being read.
BASE: ContextVar[Path | None] = ContextVar("BASE", default=None)
_NUMBER = re.compile(r"([-+]?[\d_]*\.?[\d_]*(?:e[-+]?\d+)?)\s*([a-z%]*)")
_THOUSANDS = re.compile(r"[1-9]\d{0,2}(,\d{3})+")
_BYTES = {f"{p}{unit}": base**n for n, p in enumerate("kmgt", 1) for unit, base in
          (("", 1024), ("ib", 1024), ("b", 1000))}  # fmt: skip


def is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and value.strip().lower() in ("", "null", "~"))


def text(value: Any) -> str:
    if isinstance(value, dict | list | tuple):
        raise ValueError(f"takes one value, not {value}")
    return str(value).strip()


def number(value: Any, units: dict[str, float] | None = None) -> float:
    spelt = text(value).lower().replace("\N{MINUS SIGN}", "-")
    if re.fullmatch(r"[1-9]\d{0,2}([,\s']\d{3})+", spelt):
        spelt = re.sub(r"\D", "", spelt)
    match, units = _NUMBER.fullmatch(spelt), {"": 1, **(units or {})}
    try:
        result = float(match[1]) * units[match[2]] if match else math.nan
    except (ValueError, KeyError):
        result = math.nan
    if not math.isfinite(result):
        hint = "; write decimals with a point" if re.fullmatch(r"\d+,\d+.*", spelt) else ""
        raise ValueError(f'"{value}" is not a number{hint}')
    return result


def integer(value: Any) -> int:
    if re.fullmatch(r"0\d+", text(value)):  # the tail of "1,024" in a list; octal to papermill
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
    """90s, 10min, 2h, or with colons as Slurm has it. A bare number is seconds."""
    if match := re.fullmatch(r"(?:(?:(\d+)-)?(\d+):)?(\d+):(\d\d)", text(value)):
        days, hours, minutes, rest = (float(part or 0) for part in match.groups())
        return ((days * 24 + hours) * 60 + minutes) * 60 + rest
    names = {1: "s sec seconds", 60: "m min minutes", 3600: "h hour hours", 86400: "d day days"}
    return number(value, {name: unit for unit, spelt in names.items() for name in spelt.split()})


def size(value: Any) -> int:
    return round(number(value, {"b": 1, **_BYTES}))


def bandwidth(value: Any) -> float:
    """Bytes a second. Only its case tells Gb from GB, so "gb" and a bare number are refused."""
    units = r"(?i:([kmgt])(bits?|bytes?|be))|([kKMGT])([bB])|([kmgt])(b)(?=ps)"
    if not (match := re.fullmatch(rf"(.*\d)\s*(?:{units})(?:/s|/sec|ps)?", text(value))):
        raise ValueError(f'"{value}" needs a clear unit, as in 25Gbit or 3GB/s')
    amount, prefix, unit = filter(None, match.groups())
    bits = 8 if unit == "B" or unit.lower().startswith("by") else 1
    if (rate := number(amount) * 1000 ** ("kmgt".index(prefix.lower()) + 1) * bits / 8) < 1:
        raise ValueError(f'"{value}" is too little to carry anything')
    return rate


def boolean(value: Any) -> bool:
    spelt = text(value).lower()
    if spelt not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError(f'"{value}" is neither true nor false')
    return spelt in ("true", "yes", "on", "1")


def squash(name: str) -> str:
    """ResNet-18, resnet_18 and resnet18 are one name."""
    return re.sub(r"[-_\s]", "", unicodedata.normalize("NFKC", name).lower())


def match(spelt: str, names: Iterable[str]) -> str | None:
    return next((name for name in names if squash(name) == squash(spelt)), None)


def choice(kind: str, names: Iterable[str]) -> Callable[[Any], str]:
    def parse(value: Any) -> str:
        if name := match(text(value), names):
            return name
        raise ValueError(unknown(kind, text(value), names))

    return parse


def path(value: Any) -> Path:
    start, spelt = BASE.get() or Path.cwd(), Path(text(value)).expanduser()
    if not os.path.exists(start / spelt):  # noqa: PTH110 (Path.exists raises on very long names)
        spelt = Path(str(spelt).replace("\\", "/"))
    return (start / spelt).resolve()


def numbers(value: Any) -> list[Any]:
    """The items of a list of whole numbers, which may be one string: "1,2,4" or "1 2 4"."""
    if not isinstance(value, str):
        return items(value)
    spelt = value.strip().strip("[]()")
    if _THOUSANDS.fullmatch(grouped := re.sub(r"\s", ",", spelt)):
        parts = grouped.split(",")
        if any(part.startswith("0") for part in parts):
            return [spelt]
        if any(int(part).bit_count() != 1 for part in parts):  # 64,128 can only mean two sizes
            raise ValueError(
                f'"{value}" is ambiguous; write {"".join(parts)} or [{", ".join(parts)}]'
            )
    return [part for part in re.split(r"[,;\s]+", spelt) if part]


def decimals(value: Any) -> list[Any]:
    if isinstance(value, str) and re.fullmatch(r"\d+,\d+(e-?\d+)?\s*%?", value.strip().lower()):
        raise ValueError(f'"{value}" is ambiguous; write decimals with a point, and lists in [ ]')
    # YAML reads [0,01] as two items. Reading both first reports that, and not that 0 is too small.
    return [decimal(item) for item in items(value)]


def items(value: Any) -> list[Any]:
    """A list, one value, or a string of values with commas between them."""
    if (
        isinstance(value, str)
        and re.search(r"[,;\[]", value)
        and not path(value.split(":")[0]).exists()
    ):
        parts = re.split("[,;]", value.strip().removeprefix("[").removesuffix("]"))
        return [part.strip().strip("'\"") for part in parts if part.strip()]
    if isinstance(value, str | dict) or not isinstance(value, Iterable):
        return [value]
    return [item for item in value if not is_blank(item)]
