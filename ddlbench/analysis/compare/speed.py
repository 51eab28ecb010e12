"""Judging throughput, the latency of inference, and the latency and bandwidth of collectives.

A launch gives one observation of each measure. The main measures must each rule out a slowdown.
The details, such as one size of message, are too many and too noisy for that. They are shown, and
count, only if they show a slowdown.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import geometric_mean

import numpy as np

from ddlbench.analysis import statistics
from ddlbench.analysis.compare import soundness
from ddlbench.analysis.compare.judgement import REGRESSION, Judgement
from ddlbench.analysis.compare.matching import Match, latest_ok, pairs
from ddlbench.analysis.results import StoredRun
from ddlbench.analysis.statistics import welch_difference
from ddlbench.analysis.tables import figure, with_interval

#: Up to this size, the time of a collective is mostly latency.
LARGEST_SMALL_MESSAGE = 16 * 2**10
#: It needs no interval if even the best new repeat has less than this share of the worst old speed.
COLLAPSE = 1 / 3
#: A detail cannot pass if every repeat is slower, and it has only this share of the least speed
#: that is tolerated.
SUSPICIOUS = 2 / 3
#: One launch's seconds for one collective, by the bytes of the message.
Timings = dict[int, float]


@dataclass(frozen=True)
class Measure:
    name: str
    old: Sequence[float]
    new: Sequence[float]
    #: Whether less is better.
    is_time: bool = False

    def speeds(self) -> tuple[list[float], list[float]]:
        """The old and the new observations, in a form in which more is better."""
        power = -1 if self.is_time else 1
        return [value**power for value in self.old], [value**power for value in self.new]


def judgements(match: Match, threshold: float, collectives: int) -> list[Judgement]:
    """`collectives` is the number of configurations in the comparison that time collectives."""
    old, new = latest_ok(match.old), latest_ok(match.new)
    if not new:
        return []
    if "measurements" in old[0].outcome:
        timings = [[_timings(run) for run in runs] for runs in (old, new)]
        judged = of_collectives(timings[0], timings[1], threshold, collectives)
    else:
        judged = _of_model(old, new, threshold)
    if soundness.disturbance(match) or soundness.has_several_environments(match.new):
        return [judgement.inconclusive("its times cannot be trusted") for judgement in judged]
    return judged


def _of_model(old: list[StoredRun], new: list[StoredRun], threshold: float) -> list[Judgement]:
    def times(name: str, field: str, factor: float = 1e3) -> Measure:
        return Measure(name, _figures(old, field, factor), _figures(new, field, factor), True)

    rate = "samples_per_second"
    main = [
        Measure("throughput, samples/s", _figures(old, rate), _figures(new, rate)),
        times("median latency, ms", "latency_p50_seconds"),
    ]
    if not main[0].old:  # A script whose samples cannot be counted has no throughput.
        main.append(times("step time, ms", "step_seconds"))
    details = [times(f"p{n} latency, ms", f"latency_p{n}_seconds") for n in (95, 99)]
    judged = [_judge(measure, threshold) for measure in main if measure.old]
    if (time := _time_to_target(old, new)).old:
        judged.append(_judge_time_to_target(time, threshold))
    return judged + _slower_details(details, threshold)


def _judge_time_to_target(time: Measure, threshold: float) -> Judgement:
    """It moves in whole evaluations, so it need not rule out a slowdown. But it must show none."""
    if slower := _slower_details([time], threshold):
        return slower[0]
    old, new = time.speeds()
    if len(new) > 1 and max(new) < (1 - threshold) * min(old):
        return _shown(time).inconclusive("every repeat takes longer; run more repeats")
    return _shown(time)


def _figures(runs: Sequence[StoredRun], field: str, factor: float = 1) -> list[float]:
    values = [run.outcome.get(field) for run in runs]
    return [factor * value for value in values if isinstance(value, int | float) and value > 0]


def _time_to_target(old: list[StoredRun], new: list[StoredRun]) -> Measure:
    """This depends on the seed, so only the seeds that reach the target in both studies count."""
    seconds = [_figures(pair, "seconds_to_target") for pair in pairs(old, new)]
    both = [pair for pair in seconds if len(pair) == 2]
    return Measure("time to target, s", [it[0] for it in both], [it[1] for it in both], True)


def _timings(run: StoredRun) -> dict[str, Timings]:
    by_operation: dict[str, Timings] = {}
    for timing in run.outcome.get("measurements", []):
        by_operation.setdefault(timing["collective"], {})[timing["bytes"]] = timing["seconds"]
    return by_operation


def of_collectives(
    old: Sequence[dict[str, Timings]],
    new: Sequence[dict[str, Timings]],
    threshold: float,
    configurations: int,
) -> list[Judgement]:
    """Each launch is given as its timings by operation."""
    missing = []
    main: list[Measure] = []
    details: list[Measure] = []
    for operation, sizes in old[0].items():
        before, after = [[launch.get(operation, {}) for launch in side] for side in (old, new)]
        if any(timings.keys() < sizes.keys() for timings in after):
            missing.append(Judgement(operation).regression("it is no longer timed at every size"))
            continue
        common = sorted(set(sizes).intersection(*before, *after))
        main += _latency_and_bandwidth(operation, common, before, after)
        for size in common:
            times = [[1e3 * timings[size] for timings in side] for side in (before, after)]
            details.append(Measure(f"{operation} of {_size(size)}, ms", times[0], times[1], True))

    judged = [
        # Launches that agree to the last digit show no change, however much their repeats differ.
        _shown(measure)
        if measure.old == measure.new
        else _judge(measure, threshold, len(main) * configurations)
        for measure in main
    ]
    slower = [it.measure.partition(" ")[0] for it in judged if it.verdict == REGRESSION]
    # An operation that is slower as a whole would otherwise be listed again at every size.
    by_size = _slower_details(details, threshold, configurations)
    return missing + judged + [it for it in by_size if it.measure.partition(" ")[0] not in slower]


def _latency_and_bandwidth(
    operation: str, sizes: list[int], old: list[Timings], new: list[Timings]
) -> Iterator[Measure]:
    """The mean time of the small messages, and the bytes per second of the others together."""
    small = [size for size in sizes[:-1] if size <= LARGEST_SMALL_MESSAGE] or sizes[:1]
    large = [size for size in sizes if size not in small]

    def latencies(launches: list[Timings]) -> list[float]:
        return [1e3 * geometric_mean(timings[size] for size in small) for timings in launches]

    def bandwidths(launches: list[Timings]) -> list[float]:
        return [sum(large) / sum(timings[size] for size in large) / 1e6 for timings in launches]

    if small:
        yield Measure(f"{operation} latency, ms", latencies(old), latencies(new), is_time=True)
    if large:
        yield Measure(f"{operation} bandwidth, MB/s", bandwidths(old), bandwidths(new))


def _size(count: int) -> str:
    for unit, scale in (("MiB", 2**20), ("KiB", 2**10)):
        if count >= scale:
            return f"{count / scale:.4g} {unit}"
    return f"{count} B"


def _shown(measure: Measure) -> Judgement:
    """The figures of a measure, with the verdict `pass`."""
    return Judgement(
        measure.name,
        old=figure(geometric_mean(measure.old)),
        new=figure(geometric_mean(measure.new)),
        change=with_interval(statistics.ratio(measure.new, measure.old)),
    )


def _judge(measure: Measure, threshold: float, tests: int = 1) -> Judgement:
    """`tests` is the number of measures that share one chance of a false regression."""
    if not measure.new:
        return Judgement(measure.name).inconclusive("the new runs did not measure it")
    shown = _shown(measure)
    old, new = measure.speeds()
    least = 1 - threshold
    ratio = statistics.ratio(new, old)
    if max(new) / min(old) < min(COLLAPSE, least) or _is_slower(old, new, least, tests):
        return shown.regression(_loss(measure, ratio.value))
    if min(len(old), len(new)) < 2:
        return shown.inconclusive("one repeat gives no interval; run 3 or more of each")
    if ratio.low >= least:
        return shown
    if ratio.high < least:
        return shown.inconclusive("among so many measures this may be chance; run more repeats")
    if repeats := statistics.repeats_to_settle(new, old, least):
        why = f"about {repeats} repeats of each would settle it"
        return replace(shown.inconclusive(why), repeats=repeats)
    return shown.inconclusive("it lies on the threshold; over 1,000 repeats would be needed")


def _slower_details(
    details: list[Measure], threshold: float, configurations: int = 1
) -> list[Judgement]:
    measured = [detail for detail in details if detail.old and detail.new]
    least = 1 - threshold
    judged = []
    for detail in measured:
        old, new = detail.speeds()
        kept = geometric_mean(new) / geometric_mean(old)
        if kept >= least:
            continue
        if _is_slower(old, new, least, len(measured) * configurations):
            judged.append(_shown(detail).regression(_loss(detail, kept)))
        elif kept < SUSPICIOUS * least and max(new) < min(old):
            judged.append(_shown(detail).inconclusive("it may be much slower; run more repeats"))
    return judged


def _is_slower(old: list[float], new: list[float], least: float, tests: int) -> bool:
    """Whether the interval of new / old is below `least`, after Bonferroni's correction."""
    level = 1 - (1 - statistics.LEVEL) / tests
    difference = welch_difference(np.log(new).tolist(), np.log(old).tolist(), level)
    return difference.high < math.log(least)


def _loss(measure: Measure, kept: float) -> str:
    return f"it takes {1 / kept - 1:.1%} longer" if measure.is_time else f"{1 - kept:.1%} slower"
