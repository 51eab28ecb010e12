"""What the data says of each workload, in sentences and in one table."""

from collections.abc import Callable
from itertools import pairwise

from ddlbench.analysis import statistics
from ddlbench.analysis.summary import Pool, Workload
from ddlbench.analysis.tables import Table, figure, group, with_interval
from ddlbench.implementations.descriptions import IMPLEMENTATIONS

#: More workers pay if they bring at least this share of the gain that ideal scaling would.
PAYING_SHARE = 0.25


def sentences(workload: Workload) -> list[str]:
    if not workload.ranked:
        caveats = sorted({pool.caveat or "no run has a rate" for pool in workload.pools})
        return [f"No run can be ranked: {'; '.join(caveats)}."]
    found = [
        _fastest(workload),
        _soonest(workload),
        _scaling(workload),
        _software(workload),
        _head_start(workload),
    ]
    return [sentence for sentence in found if sentence]


def table(workload: Workload) -> Table:
    rows, metric = [], workload["metric"]
    for pool in workload.pools:
        diverged = sum(run["status"] == "diverged" for run in pool.runs)
        notes = [pool.caveat, diverged and f"{diverged} diverged"]
        to_target = (
            with_interval(pool.across_all("seconds_to_target")) or f"{_reached(pool)} reached"
        )
        rows.append(
            {
                "implementation": pool.series(),
                "workers": pool["workers"],
                "runs": len(pool.runs),
                "samples/s": with_interval(pool.rate),
                "tokens/s": with_interval(pool.across_all("tokens_per_second")),
                **{
                    f"p{percent} ms": with_interval(latency and latency.times(1000))
                    for percent in (50, 95, 99)
                    for latency in [pool.across_all(f"latency_p{percent}_seconds")]
                },
                "speed-up": with_interval(pool.speed_up),
                f"final {metric}": with_interval(pool.score, percent=metric == "accuracy"),
                "seconds to target": None if pool["target"] is None else to_target,
                "note": "; ".join(note for note in notes if note),
            }
        )
    return Table(rows, f"figures {workload.title}")


def _reached(pool: Pool) -> str:
    return f"{len(pool.values('seconds_to_target'))} of {len(pool.runs)}"


def _listed(names: list[str], last: str = "and") -> str:
    if len(names) > 5:
        names = [*names[:4], f"{len(names) - 4} others"]
    return f" {last} ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _doubt(ranked: list[Pool], values: Callable[[Pool], list[float]]) -> str | None:
    """Why the first is not a winner, if it is not."""
    best, *others = ranked
    if len(values(best)) < 2:
        return "one repeat cannot name a winner"
    if single := [other.name for other in others if len(values(other)) < 2]:
        return f"no winner can be named while {_listed(single)} has only one repeat"
    is_tied = statistics.inseparable(values(best), [values(other) for other in others])
    tied = [other.name for other, flag in zip(others, is_tied, strict=True) if flag]
    if not tied:
        return None
    names = "any of the others" if len(tied) == len(others) > 1 else _listed(tied, "or")
    return f"it is a tie: the repeats cannot separate it from {names}"


def _fastest(workload: Workload) -> str:
    best, *others = workload.ranked
    rate = f"{figure(statistics.geometric_mean(best.rates).value)} samples a second"
    if not others:
        return f"{best.name} runs at {rate}. There is nothing to rank it against."
    gain = ""
    if workload.baselines and best.base is not best:
        gain = f" That is {with_interval(best.speed_up)} times the rate of {workload.baseline}."
    if doubt := _doubt(workload.ranked, lambda pool: pool.rates):
        return f"The highest rate is {rate}, by {best.name}, but {doubt}.{gain}"
    lead = with_interval(statistics.ratio(best.rates, others[0].rates))
    if others[0] is best.base:  # the lead says it already
        gain = ""
    return f"Fastest is {best.name}, at {rate}: {lead} times the rate of {others[0].name}.{gain}"


def _soonest(workload: Workload) -> str | None:
    if (target := workload["target"]) is None:
        return None
    goal = (
        f"{100 * target:g}% accuracy"
        if workload["metric"] == "accuracy"
        else f"{workload['metric']} {target:g}"
    )
    missed = [
        f"{pool.name} ({_reached(pool)} reached)" for pool in workload.pools if not pool.times
    ]
    misses = f" The target was missed by {_listed(missed)}." if missed else ""
    ranked = [pool for pool in workload.ranked if pool.times]
    ranked.sort(key=lambda pool: statistics.geometric_mean(pool.times).value)
    if not ranked:
        return f"Nothing that can be ranked reached {goal} in every repeat.{misses}"
    best, *others = ranked
    time = f"{figure(statistics.geometric_mean(best.times).value)} s"
    if not others:
        return f"{best.name} reaches {goal} in {time}.{misses}"
    if doubt := _doubt(ranked, lambda pool: pool.times):
        return f"The shortest time to {goal} is {time}, by {best.name}, but {doubt}.{misses}"
    lead = with_interval(statistics.ratio(others[0].times, best.times))
    second = f"{others[0].name} takes {lead} times as long"
    return f"Soonest to {goal} is {best.name}, in {time}; {second}.{misses}"


def _scaling(workload: Workload) -> str:
    stops, pays, unclear = [], [], []
    for series in group(workload.ranked, Pool.series):
        sizes, name = sorted(series, key=lambda pool: pool["workers"]), series[0].series()
        if (base := sizes[0].base) and base["workers"] < sizes[0]["workers"]:
            sizes.insert(0, base)
        steps = [(a, b) for a, b in pairwise(sizes) if min(len(a.rates), len(b.rates)) > 1]
        gains = [statistics.ratio(b.rates, a.rates) for a, b in steps]
        needed = [1 + PAYING_SHARE * (b["workers"] / a["workers"] - 1) for a, b in steps]
        # It has stopped paying only where no later step is shown to pay again.
        start = max((i + 1 for i, gain in enumerate(gains) if gain.low > needed[i]), default=0)
        short = [i for i in range(start, len(steps)) if gains[i].high < needed[i]]
        if short:
            fewer, more = (pool["workers"] for pool in steps[short[0]])
            gain = f"{more} give {with_interval(gains[short[0]])} times the rate"
            stops.append(f"beyond {fewer} for {name}, where {gain}")
        elif start < len(steps):
            unclear.append(f"{name} beyond {steps[start][0]['workers']}")
        elif steps:
            pays.append(f"{name} (up to {steps[-1][1]['workers']})")
    found = [
        stops and f"Adding workers stops paying {'; '.join(stops)}.",
        pays and f"Adding workers still pays for {_listed(pays)}.",
        unclear
        and f"The repeats cannot tell whether more workers pay for {_listed(unclear, 'or')}.",
    ]
    return " ".join(sentence for sentence in found if sentence)


def _head_start(workload: Workload) -> str | None:
    ahead = workload["spec"].data.read_ahead(workload["threads"])
    if workload["steps"] and workload["steps"] < 10 * ahead:
        return (
            f"Up to {ahead} of the {workload['steps']} timed batches may have been read during "
            f"warm-up, which would flatter these rates; use {10 * ahead} steps or more."
        )
    return None


def _software(workload: Workload) -> str | None:
    environments = [pool["outcome"]["environment"] for pool in workload.pools]
    frameworks = {description.package for description in IMPLEMENTATIONS.values()}

    def values(key: str) -> set[str | None]:
        """Only the runs of a framework record its version."""
        return {found.get(key) for found in environments if key in found or key not in frameworks}

    if differing := sorted(
        {key for found in environments for key in found if len(values(key)) > 1}
    ):
        return f"These runs did not all have the same {_listed(differing)}; see Methods."
    return None
