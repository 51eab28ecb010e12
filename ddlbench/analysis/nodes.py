"""Which nodes are slow, from a study that ran on each of them."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtr

from ddlbench.analysis import statistics
from ddlbench.analysis.tables import group
from ddlbench.core.records import Record

#: A node is named only if it is at least this much slower than the median node.
TOLERANCE = 0.05


@dataclass(frozen=True)
class NodeRate:
    name: str
    runs: int
    failed: int
    relative: float | None  # to the median node's rate
    verdict: str = ""


def node_rates(runs: list[Record]) -> list[NodeRate]:
    """Slowest first. Noise is estimated from the repeats within all nodes together."""
    placed = [run for run in runs if run["node"]]
    logs: dict[str, list[float]] = {run["node"]: [] for run in placed}
    for same in group((r for r in placed if r["samples_per_second"]), lambda r: r["config_id"]):
        by_node = group(same, lambda run: run["node"])
        own = [np.log([run["samples_per_second"] for run in members]) for members in by_node]
        median = np.median([values.mean() for values in own])
        for members, values in zip(by_node, own, strict=True):
            logs[members[0]["node"]].extend(values - median)
    measured = {name: np.array(values) for name, values in logs.items() if values}
    total = sum(map(len, measured.values()))
    freedom = total - len(measured)
    squares = sum(((values - values.mean()) ** 2).sum() for values in measured.values())

    def p_value(values: np.ndarray) -> float:
        if not (freedom and squares):
            return 1.0
        # A median is pi / 2 times as variable as a mean.
        error = math.sqrt(squares / freedom * (1 / len(values) + math.pi / 2 / total))
        return 2 * float(stdtr(freedom, -abs(values.mean()) / error))

    is_sure = dict(zip(measured, statistics.holm([*map(p_value, measured.values())]), strict=True))
    rates = []
    for members in group(placed, lambda run: run["node"]):
        name = members[0]["node"]
        relative = math.exp(measured[name].mean()) if name in measured else None
        failed = sum(run["status"] in ("failed", "timeout", "out_of_memory") for run in members)
        is_behind = relative is not None and relative < 1 - TOLERANCE
        verdict = ("slow" if is_sure[name] else "possibly slow") if is_behind else ""
        rates.append(NodeRate(name, len(members), failed, relative, verdict))
    return sorted(rates, key=lambda rate: rate.relative or 0)


def finding(rates: list[NodeRate]) -> str:
    def named(verdict: str) -> str:
        found = [rate for rate in rates if rate.verdict == verdict]
        return ", ".join(f"{r.name} ({r.relative:.0%} of the median node's rate)" for r in found)

    if sum(rate.relative is not None for rate in rates) < 2:
        return "Fewer than two nodes have a rate, so none can be called slow."
    slow, doubtful = named("slow"), named("possibly slow")
    failing = ", ".join(rate.name for rate in rates if rate.failed)
    sentences = [
        f"Slow: {slow}." if slow else f"None of the {len(rates)} nodes is shown to be slow.",
        doubtful and f"Behind, but within the noise of the repeats: {doubtful}.",
        failing and f"Runs failed on {failing}.",
    ]
    return " ".join(filter(None, sentences))
