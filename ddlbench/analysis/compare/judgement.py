"""The verdict on one measure of one configuration."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

PASS = "pass"
INCONCLUSIVE = "inconclusive"
REGRESSION = "regression"
#: From the best to the worst.
VERDICTS = (PASS, INCONCLUSIVE, REGRESSION)


@dataclass(frozen=True)
class Judgement:
    measure: str
    verdict: str = PASS
    why: str | None = None
    #: The figures, as they are shown.
    old: str | None = None
    new: str | None = None
    change: str | None = None
    #: The repeats of each study that would settle it, if that is known.
    repeats: int | None = None

    def regression(self, why: str) -> "Judgement":
        return replace(self, verdict=REGRESSION, why=why)

    def inconclusive(self, why: str) -> "Judgement":
        return replace(self, verdict=INCONCLUSIVE, why=why)


def worst(judgements: Iterable[Judgement]) -> str:
    return max((judgement.verdict for judgement in judgements), key=VERDICTS.index, default=PASS)
