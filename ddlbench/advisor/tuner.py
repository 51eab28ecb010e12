"""Which of a workload's configurations a search should try next, and which deserve real runs.

This is arithmetic on predictions and measurements alone, so that it can be simulated. It knows
nothing of the budget. All rates are in samples per second.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import geometric_mean

from ddlbench.core import compression
from ddlbench.core.config import Config
from ddlbench.core.options import OFFLOAD, TENSOR_PARALLEL
from ddlbench.implementations.descriptions import IMPLEMENTATIONS

# A configuration may be this many times as fast as it is expected to be. That depends on what has
# been measured: nothing like it, the same cost model, or the same pipeline.
DOUBT_OF_A_COST_MODEL = 1.25
DOUBT_OF_A_MESH = 1.15
DOUBT_OF_MICROBATCHES = 1.1
#: Of configurations whose predictions are this close, the plainest is tried first.
ABOUT_EQUAL = 1.02
TRIALS_PER_ROUND = 3
#: One trial is too noisy to rule out a configuration that is this close behind.
CLOSE_BEHIND = 1.15
MOST_FINALISTS = 3
#: What is predicted to need so many times the memory that ran out is ruled out whatever its passes.
FAR_MORE_MEMORY = 1.25
#: If so many have failed and none has worked, the fault is hardly in the way of parallelising.
MOST_FAILURES = 4

OUT_OF_MEMORY = "out_of_memory"
#: These problems are not statuses of a run.
OVERSUBSCRIBED, INCORRECT = "oversubscribed", "failed verification"
#: The budget has stopped its launch, which says nothing about any other.
OUT_OF_TIME = "cut short"
#: The scheduler would not run its job, and so would hardly run another of that size.
REFUSED = "not started"


@dataclass(kw_only=True, eq=False)
class Entrant:
    """A configuration in a search, with all that is known of it so far."""

    config: Config
    predicted_rate: float | None = None
    predicted_bytes: float | None = None
    may_fit: bool = True
    #: Why it cannot be launched, if it cannot.
    obstacle: str | None = None
    measured_rate: float | None = None
    #: How a launch of it has gone wrong.
    problem: str | None = None

    @property
    def is_tried(self) -> bool:
        return bool(self.measured_rate or self.problem)

    @property
    def is_stale(self) -> bool:
        return IMPLEMENTATIONS[self.config.implementation].rule.is_asynchronous

    @property
    def may_learn_worse(self) -> bool:
        return self.is_stale or compression.is_lossy(self.config)

    @cached_property
    def cost_model(self) -> str:
        """Implementations that share this have the same predictions, and much the same errors."""
        name = self.config.implementation
        shared = f"{IMPLEMENTATIONS[name].cost_model or name} {IMPLEMENTATIONS[name].rule}"
        method = compression.method_of(self.config)
        return f"{shared} {method}" if method else shared

    @cached_property
    def family(self) -> Hashable:
        """Its members differ only in their passes and in recomputation, or in their wrapper."""
        varying = ("implementation", "accumulation", "microbatches", "checkpoint", "cuts")
        settings = self.config.settings() | dict.fromkeys([*varying, "warmup_steps"])
        return self.cost_model, repr(sorted(settings.items()))

    @cached_property
    def way_of_learning(self) -> Hashable:
        """Those that share this need the same steps to a target, so their rates rank them."""
        if self.config.target is None:
            return None
        staleness = self.config.implementation if self.is_stale else None
        return self.config.global_batch, staleness or compression.way_of_losing(self.config)


class Tuner:
    """It is made anew whenever more is known. `entrants` has the plainest first."""

    def __init__(self, entrants: Sequence[Entrant], margin: float) -> None:
        self.entrants = entrants
        self.margin = margin
        self._working = [it for it in entrants if it.measured_rate and not it.problem]
        self._faulty = [it for it in entrants if it.problem]
        self._refused_sizes = {it.config.workers for it in entrants if it.problem == REFUSED}
        self._ruled_out = {it: self._why_ruled_out(it) for it in entrants if not it.is_tried}
        self._open = [it for it, reason in self._ruled_out.items() if not reason]
        if not self._open and not self._working and not self._faulty:
            self._admit_the_leanest()
        self._rates = {it: self._expected_rate(it) for it in (*self._working, *self._open)}
        self._to_beat: dict[Hashable, Entrant | None] = {}

    def expected_rate(self, entrant: Entrant) -> float | None:
        return self._rates.get(entrant) or entrant.measured_rate or entrant.predicted_rate

    def why_not_tried(self, entrant: Entrant) -> str | None:
        """None if it is promising."""
        if reason := self._ruled_out[entrant]:
            return reason
        rate = self._rates[entrant]
        if rate is None:
            return self._why_not_blindly(entrant)
        rival = self._rival_of(entrant)
        if rival is None or rate * self._doubt(entrant) > self._rate_to_beat(entrant, rival):
            return None
        if self._measured_in(entrant.family) and not entrant.config.layout:
            return "one like it fits, and it is not predicted to be clearly faster"
        return "it is predicted to be too slow to win"

    @cached_property
    def promising(self) -> list[Entrant]:
        return self._best_first(it for it in self._open if self.why_not_tried(it) is None)

    def next_trials(self) -> list[Entrant]:
        """One for each cost model, because a trial teaches much about the others that share it."""
        firsts: dict[str, Entrant] = {}
        for entrant in self.promising:
            firsts.setdefault(entrant.cost_model, entrant)
        trials = [self._first_of_family(entrant) for entrant in firsts.values()]
        # After running out of memory, several trials at once would all have to learn the same.
        has_run_out = any(it.problem == OUT_OF_MEMORY for it in self._faulty)
        return trials[: 1 if has_run_out else TRIALS_PER_ROUND]

    def finalists(self) -> list[Entrant]:
        """The best and those close behind, for each way of learning. There are two if possible."""
        measured = self._best_first(self._launchable)
        chosen: list[Entrant] = []
        for entrant in measured:
            rival = self._rival_of(entrant) or entrant
            alike = [it for it in chosen if it.way_of_learning == entrant.way_of_learning]
            is_close = self._rate(entrant) * CLOSE_BEHIND >= self._rate(rival)
            if is_close and len(alike) < (1 if entrant.may_learn_worse else MOST_FINALISTS):
                chosen.append(entrant)
        # A stale or lossy one may miss the target, so it needs a rival with exact updates.
        others = [it for it in (*measured, *self._best_first(self._open)) if not it.may_learn_worse]
        while len(chosen) < 2 or all(it.may_learn_worse for it in chosen):
            families = {it.family for it in chosen}
            remaining = [it for it in others if it not in chosen]
            if not remaining:
                break
            # A rival that only makes more passes would teach the user nothing.
            chosen.append(next((it for it in remaining if it.family not in families), remaining[0]))
        return chosen or self.promising[:2]

    def best_of_each_size(self) -> list[Entrant]:
        """They show how the workload scales. The smallest comes first."""
        by_size: dict[int, Entrant] = {}
        for entrant in self._best_first([*self._launchable, *self._open]):
            is_first = entrant.config.workers not in by_size and not entrant.may_learn_worse
            if is_first:
                by_size[entrant.config.workers] = entrant
        return [by_size[workers] for workers in sorted(by_size)]

    # What cannot work.

    @property
    def _launchable(self) -> list[Entrant]:
        return [it for it in self._working if it.config.workers not in self._refused_sizes]

    def _why_ruled_out(self, entrant: Entrant) -> str | None:
        if entrant.obstacle:
            return entrant.obstacle
        if not entrant.may_fit:
            return "it is predicted not to fit in memory"
        if entrant.config.workers in self._refused_sizes:
            return "Slurm would not run a job of its size"
        failures = sum(it.problem in ("failed", "diverged") for it in self._faulty)
        if failures >= MOST_FAILURES and not self._working:
            return f"the first {failures} configurations all failed"
        config = entrant.config
        for faulty in (it for it in self._faulty if it.problem not in (OUT_OF_TIME, REFUSED)):
            is_same_size = faulty.config.workers == config.workers
            is_same_implementation = faulty.config.implementation == config.implementation
            if faulty.problem == OUT_OF_MEMORY:
                if _needs_as_much_memory(entrant, faulty):
                    return "it needs as much memory as one that ran out of it"
            elif faulty.problem == "unavailable":
                if is_same_implementation:
                    return "it is not installed on the site"
            elif faulty.problem == OVERSUBSCRIBED:
                if is_same_size:
                    return "its workers would share cores, so it cannot be ranked"
            elif is_same_implementation and faulty.family == entrant.family:
                return f"one like it ended as {faulty.problem}"
        return None

    def _admit_the_leanest(self) -> None:
        """Nothing is predicted to fit. That is a prediction too, so it gets one test."""
        too_large = [it for it in self.entrants if it.predicted_bytes and not it.obstacle]
        if too_large:
            leanest = min(too_large, key=lambda it: it.predicted_bytes or 0)
            self._open, self._ruled_out[leanest] = [leanest], None

    # What could win.

    def _expected_rate(self, entrant: Entrant) -> float | None:
        """Its prediction, corrected by the errors of its nearest measured relatives."""
        if entrant.measured_rate or entrant.predicted_rate is None:
            return entrant.measured_rate
        kinships: list[Callable[[Entrant], Hashable]] = [
            lambda it: it.family,
            lambda it: (it.cost_model, it.config.workers),
            lambda it: it.config.workers,
            lambda it: None,
        ]
        for kinship in kinships:
            errors = [
                it.measured_rate / it.predicted_rate
                for it in self._working
                if it.measured_rate and it.predicted_rate and kinship(it) == kinship(entrant)
            ]
            if errors:
                # The error of a poor implementation says little about a different one.
                is_near = kinship in kinships[:2]
                return entrant.predicted_rate * (geometric_mean(errors) if is_near else max(errors))
        return entrant.predicted_rate

    def _rate(self, entrant: Entrant) -> float:
        return self._rates[entrant] or 0

    def _doubt(self, entrant: Entrant) -> float:
        config = entrant.config
        if self._measured_in(entrant.family):
            return DOUBT_OF_MICROBATCHES if config.microbatches and not config.recomputes else 1
        kind = entrant.cost_model, config.workers
        is_known = any((it.cost_model, it.config.workers) == kind for it in self._working)
        return DOUBT_OF_A_MESH if is_known else DOUBT_OF_A_COST_MODEL

    def _rival_of(self, entrant: Entrant) -> Entrant | None:
        """The best measured one that needs no more steps to a target than this one."""
        way = entrant.way_of_learning
        if way not in self._to_beat:
            ways = {way, None if way is None else (entrant.config.global_batch, None)}
            rivals = [it for it in self._working if it.way_of_learning in ways]
            self._to_beat[way] = max(rivals, key=self._rate, default=None)
        return self._to_beat[way]

    def _rate_to_beat(self, entrant: Entrant, rival: Entrant) -> float:
        """A lead within the margin does not matter. With fewer workers, an equal wins."""
        if entrant.config.workers < rival.config.workers:
            return self._rate(rival) / (1 + self.margin)
        return self._rate(rival) * (1 + self.margin)

    def _why_not_blindly(self, entrant: Entrant) -> str | None:
        """Without a prediction, only the plainest that fits is tried for each way of splitting."""
        if entrant.config.value_of(OFFLOAD) and self._working:
            return "it only saves memory, and others fit"
        rival = self._rival_of(entrant)
        of_its_size = [it for it in self._working if it.config.workers == entrant.config.workers]
        for other in of_its_size:
            is_plainer = _is_plainer(entrant.config, other.config)
            is_same_way = _way_of_splitting(other) == _way_of_splitting(entrant)
            is_hopeful = rival and 2 * self._rate(other) > self._rate(rival)
            if is_same_way and not (is_plainer and is_hopeful and other.family == entrant.family):
                return "it has no prediction, and one like it was tried"
        best_of_size = max(map(self._rate, of_its_size), default=None)
        if rival and best_of_size and 2 * best_of_size < self._rate(rival):
            return "it has no prediction, and its number of workers is far behind"
        return None

    # In which order.

    def _best_first(self, entrants: Iterable[Entrant]) -> list[Entrant]:
        """The plainest of those about as good as the best leads. The unpredicted come last."""
        listed = list(entrants)
        ordered = sorted(
            listed, key=lambda it: (-self._rate(it), 0 if self._rate(it) else -it.config.workers)
        )
        if ordered and self._rate(ordered[0]) and not ordered[0].measured_rate:
            near = self._rate(ordered[0]) / ABOUT_EQUAL
            plainest = next(it for it in listed if self._rate(it) >= near)
            ordered.insert(0, ordered.pop(ordered.index(plainest)))
        return ordered

    def _first_of_family(self, entrant: Entrant) -> Entrant:
        """Where only memory has run out, try the leanest. If it fails too, so would the others."""
        members = [it for it in self.promising if it.family == entrant.family]
        has_run_out = any(
            it.problem == OUT_OF_MEMORY and it.family == entrant.family for it in self._faulty
        )
        if has_run_out and not self._measured_in(entrant.family):
            return max(members, key=lambda it: (it.config.passes, it.config.recomputes))
        in_order = set(members)
        return self._best_first(it for it in self._open if it in in_order)[0]

    def _measured_in(self, family: Hashable) -> bool:
        return any(it.family == family for it in self._working)


def _way_of_splitting(entrant: Entrant) -> Hashable:
    return entrant.cost_model, entrant.config.value_of(TENSOR_PARALLEL)


def _is_plainer(config: Config, other: Config) -> bool:
    return (config.passes, config.recomputes) < (other.passes, other.recomputes)


def _needs_as_much_memory(entrant: Entrant, exhausted: Entrant) -> bool:
    """The prediction was too low, but it is unknown whether for the weights or the activations."""
    config, other = entrant.config, exhausted.config
    has_as_large_passes = config.samples_per_pass >= other.samples_per_pass and (
        other.recomputes or not config.recomputes
    )
    if not (entrant.predicted_bytes and exhausted.predicted_bytes):
        return has_as_large_passes and entrant.family == exhausted.family
    share = entrant.predicted_bytes / exhausted.predicted_bytes
    return share >= (1 / ABOUT_EQUAL if has_as_large_passes else FAR_MORE_MEMORY)
