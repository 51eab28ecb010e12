"""Which nodes are slow, from a study that ran on each of them."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ddlbench.analysis import statistics
from ddlbench.analysis.runs_table import split
from ddlbench.analysis.tables import Cell, Table, percentage

#: A node is named only if it is at least this much slower than the median node.
TOLERANCE = 0.05
SLOW = "slow"
POSSIBLY_SLOW = "possibly slow"
_FAILURES = ["failed", "timeout", "out_of_memory"]


@dataclass(frozen=True, kw_only=True)
class NodeRate:
    name: str
    runs: int
    failed: int
    #: Its rate as a share of the median node's. It is None if none of its runs has a rate.
    relative: float | None
    verdict: str = ""


def rates_by_study(runs: pd.DataFrame) -> dict[str, list[NodeRate]]:
    """The nodes of each study in a runs table, with the slowest first."""
    placed = runs[runs["node"].notna()]
    return {study["study"].iloc[0]: _node_rates(study) for study in split(placed, "study")}


def _node_rates(runs: pd.DataFrame) -> list[NodeRate]:
    offsets = _offsets(runs[runs["samples_per_second"] > 0])
    is_significant = dict(zip(offsets, statistics.holm(_p_values(offsets)), strict=True))
    rates = []
    for on_node in split(runs, "node"):
        name = on_node["node"].iloc[0]
        relative = math.exp(offsets[name].mean()) if name in offsets else None
        verdict = ""
        if relative is not None and relative < 1 - TOLERANCE:
            verdict = SLOW if is_significant[name] else POSSIBLY_SLOW
        failed = int(on_node["status"].isin(_FAILURES).sum())
        rates.append(
            NodeRate(
                name=name, runs=len(on_node), failed=failed, relative=relative, verdict=verdict
            )
        )
    return sorted(rates, key=lambda rate: rate.relative or 0)


def _offsets(runs: pd.DataFrame) -> dict[str, np.ndarray]:
    """By node, the log of each run's rate over the median node's rate in that configuration."""
    offsets: dict[str, list[float]] = {}
    for configuration in split(runs, "config_id"):
        by_node = configuration.groupby("node", sort=False)["samples_per_second"]
        logs = {node: np.log(rates.to_numpy()) for node, rates in by_node}
        median = np.median([values.mean() for values in logs.values()])
        for node, values in logs.items():
            offsets.setdefault(node, []).extend(values - median)
    return {node: np.array(values) for node, values in offsets.items()}


def _p_values(offsets: dict[str, np.ndarray]) -> list[float]:
    """Tests each node against the median, with the variance of all nodes' repeats pooled."""
    total = sum(len(values) for values in offsets.values())
    freedom = total - len(offsets)
    squares = sum(((values - values.mean()) ** 2).sum() for values in offsets.values())
    if not freedom or not squares:
        return [1.0] * len(offsets)
    p_values = []
    for values in offsets.values():
        # The variance of a median is pi / 2 times that of a mean.
        error = math.sqrt(squares / freedom * (1 / len(values) + math.pi / 2 / total))
        p_values.append(statistics.two_sided(values.mean() / error, freedom))
    return p_values


def finding(rates: list[NodeRate]) -> str:
    def with_verdict(verdict: str) -> str:
        return ", ".join(
            f"{rate.name} ({rate.relative:.0%} of the median node's rate)"
            for rate in rates
            if rate.verdict == verdict
        )

    if sum(rate.relative is not None for rate in rates) < 2:
        return "Fewer than two nodes have a rate, so none can be called slow."
    slow = with_verdict(SLOW)
    sentences = [
        f"Slow: {slow}." if slow else f"None of the {len(rates)} nodes is shown to be slow."
    ]
    if doubtful := with_verdict(POSSIBLY_SLOW):
        sentences.append(f"Behind, but within the variation of the repeats: {doubtful}.")
    if failing := [rate.name for rate in rates if rate.failed]:
        sentences.append(f"Runs failed on {', '.join(failing)}.")
    return " ".join(sentences)


def table(by_study: dict[str, list[NodeRate]], name_studies: bool) -> Table:
    rows: list[dict[str, Cell]] = [
        {
            "study": study if name_studies else None,
            "node": rate.name,
            "runs": rate.runs,
            "failed": rate.failed or None,
            "share of the median node's rate": percentage(rate.relative, 1)
            if rate.relative
            else None,
            "verdict": rate.verdict,
        }
        for study, rates in by_study.items()
        for rate in rates
    ]
    return Table(rows, "nodes")
