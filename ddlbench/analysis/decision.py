"""Which of several configurations is fastest, how sure that is, and what to repeat next.

This is arithmetic on their figures alone, so benchmarks/decisions.py can simulate it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from ddlbench.analysis.contrasts import Contrast, Contrasts, Sample
from ddlbench.analysis.statistics import LEVEL, Estimate

FASTER, EQUIVALENT, UNDECIDED = "faster", "equivalent", "undecided"
#: Beyond this many repeats of each, no number is given.
MOST_REPEATS_FORESEEN = 1000

# `repeats: auto` looks at the figures after every round, and each look is another chance of a false
# winner. So a look takes less than the usual risk of 5%. These were chosen by simulation, so that
# all the looks together take no more than that.
_RISK_OF_A_LOOK = 0.025
#: Most leads that matter show within this many repeats. After that, the risk of a look shrinks.
_EARLY_REPEATS = 3
_SHRINKING_POWER = 1.5
#: With fewer degrees of freedom, one look says less about the next, so each takes less risk.
_AMPLE_FREEDOM = 10


@dataclass(frozen=True, kw_only=True)
class Lead:
    """The leader against one rival."""

    #: The leader's speed over the rival's.
    ratio: Estimate
    verdict: str


class Decision:
    """A larger figure is better. Configurations are known by their positions in `samples`."""

    def __init__(self, samples: Sequence[Sample], margin: float, is_sequential: bool) -> None:
        self.contrasts = Contrasts(samples)
        self.margin = margin
        self.is_sequential = is_sequential
        means = self.contrasts.means
        #: From the fastest to the slowest.
        self.order = sorted(range(len(samples)), key=lambda index: -means[index])
        self.leader = self.order[0]

    @cached_property
    def leads(self) -> dict[int, Lead]:
        """By rival, from the fastest to the slowest."""
        return {rival: self.lead(self.leader, rival) for rival in self.order[1:]}

    @property
    def verdict(self) -> str:
        """A winner has to beat every rival. More rivals only make that harder, so the intervals
        need no widening for their number."""
        verdicts = {lead.verdict for lead in self.leads.values()}
        if not verdicts or UNDECIDED in verdicts:
            return UNDECIDED
        return EQUIVALENT if EQUIVALENT in verdicts else FASTER

    def rivals(self, verdict: str) -> list[int]:
        return [rival for rival, lead in self.leads.items() if lead.verdict == verdict]

    def lead(self, ahead: int, behind: int) -> Lead:
        contrast = self.contrasts.between(ahead, behind)
        repeats = min(self.contrasts.counts[ahead], self.contrasts.counts[behind])
        return self._judge(contrast, repeats)

    def repeats_needed(self, rival: int) -> int | None:
        """How many repeats of it and of the leader would decide between them, if their ratio and
        their noise stay as they are. None if that is unknown, or is too many."""
        contrast = self.contrasts.between(self.leader, rival)
        counts = [self.contrasts.counts[self.leader], self.contrasts.counts[rival]]
        if math.isnan(contrast.error):
            return None
        noise = contrast.error / math.sqrt(sum(1 / count for count in counts))
        repeats = min(counts) + 1
        while repeats <= MOST_REPEATS_FORESEEN:
            then = [max(count, repeats) for count in counts]
            foreseen = contrast._replace(
                error=noise * math.sqrt(sum(1 / count for count in then)),
                freedom=contrast.freedom + (sum(then) - sum(counts)) / 2,
            )
            if self._judge(foreseen, repeats).verdict != UNDECIDED:
                return repeats
            repeats += max(1, repeats // 10)
        return None

    def next_round(self) -> tuple[list[int], int]:
        """The configurations to repeat, and how many times each. There are none once it is decided.

        The leader's launches count against every rival, so they often settle the more distant ones
        for nothing. A round therefore takes only the closest quarter of the undecided rivals.
        """
        undecided = self.rivals(UNDECIDED)
        if not undecided:
            return [], 0
        undecided.sort(key=self._t_statistic)
        members = [self.leader, *undecided[: math.ceil(len(undecided) / 4)]]
        # Rounds grow, because each is another look and another wait in the queue.
        return members, max(1, min(self.contrasts.counts[index] for index in members) // 3)

    def _t_statistic(self, rival: int) -> float:
        """The lead in standard errors. A rival that has no interval yet counts as the closest."""
        contrast = self.contrasts.between(self.leader, rival)
        return -1 if math.isnan(contrast.error) else contrast.difference / contrast.error

    def _judge(self, contrast: Contrast, repeats: int) -> Lead:
        """A lead that is certain but within the margin does not matter, so it is equivalence."""
        ratio = contrast.ratio(1 - _RISK_OF_A_LOOK if self.is_sequential else LEVEL)
        if 1 / (1 + self.margin) <= ratio.low and ratio.high <= 1 + self.margin:
            return Lead(ratio=ratio, verdict=EQUIVALENT)
        if self.is_sequential and not math.isnan(contrast.error):
            ratio = contrast.ratio(1 - _risk_of_a_winner(repeats, contrast.freedom))
        return Lead(ratio=ratio, verdict=FASTER if ratio.low > 1 else UNDECIDED)


def _risk_of_a_winner(repeats: int, freedom: float) -> float:
    late = min(1, (_EARLY_REPEATS / repeats) ** _SHRINKING_POWER)
    return _RISK_OF_A_LOOK * late * min(1, math.sqrt(freedom / _AMPLE_FREEDOM))
