"""What a study has measured, set against its advice. A measurement outranks a prediction."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from ddlbench.advisor.search import Choice
from ddlbench.analysis.answer import Answer, LeftOut, answers
from ddlbench.analysis.decision import UNDECIDED
from ddlbench.analysis.estimates import RATE, TIME_TO_TARGET, EstimateRow
from ddlbench.analysis.labels import listed
from ddlbench.analysis.predictions import check_predictions
from ddlbench.analysis.result_tables import ResultTables
from ddlbench.analysis.results import UNFINISHED, StoredRun
from ddlbench.analysis.tables import figure

#: Predicted rates that differ by less than this share cannot be told apart.
USUAL_ERROR = 0.1


def evidence_of(runs: Sequence[StoredRun]) -> "Evidence | None":
    """These are the runs of one workload. Of several platforms, the one with most runs counts."""
    if all(run.status in (*UNFINISHED, "unsupported") for run in runs):
        return None
    by_platform = answers(ResultTables.of(runs))
    return Evidence(max(by_platform, key=lambda it: sum(row.finished for row in it.contenders)))


@dataclass(frozen=True)
class Evidence:
    answer: Answer

    def measured(self, choice: Choice, measure: str) -> EstimateRow | None:
        workload = self.answer.workload
        number = self._configurations.get(choice.config.id) if choice.as_studied else None
        if workload is None or number is None:
            return None
        row = workload.row(number, measure)
        return row if row.estimate else None

    def left_out(self, choice: Choice) -> LeftOut | None:
        """Why the answer does not rank this choice, if it has been tried."""
        return self._tried_and_left_out.get(choice.config.id) if choice.as_studied else None

    def has_tried(self, choice: Choice) -> bool:
        return bool(self.measured(choice, RATE) or self.left_out(choice))

    def in_order(self, choices: list[Choice]) -> list[Choice]:
        """The best first, by measured figures wherever there are any."""
        if not any(map(self.has_tried, choices)):
            return choices
        known = [choice.samples_to_target or math.inf for choice in choices]
        measure = self.answer.measure

        def order(choice: Choice) -> tuple[bool, float]:
            row = None if self.left_out(choice) else self.measured(choice, measure)
            is_last = row is None and (self.has_tried(choice) or not choice.prediction.fits)
            is_last = is_last or (choice.is_unproven and row is None)
            if measure == RATE:
                return is_last, -(row.value if row else choice.rate)
            samples = choice.samples_to_target or min(known)
            return is_last, row.value if row else samples / choice.rate

        return sorted(choices, key=order)

    def recommendation(self, favourite: Choice, name: str) -> str | None:
        """What the measurements say of the choice that is predicted to be best."""
        answer = self.answer
        prediction = f"The prediction favours {name}, at about {figure(favourite.rate)} samples/s"
        objection = None
        if left_out := self.left_out(favourite):
            objection = f"{prediction}, but that was tried, and is not ranked: {left_out.reason}."
        if (best := answer.recommended) is None:
            return objection
        is_open = answer.verdict == UNDECIDED
        opening = "the best so far is" if is_open else "use"
        measured = f"By measurement, {opening} {best.label.name}, at {self._speed(best)}."
        if objection:
            return f"{measured} {objection}"
        if (row := self.measured(favourite, RATE)) is None:
            return f"{measured} {prediction}, which has not been measured. Run it to find out."
        if row.configuration == best.configuration:
            return f"{measured} The prediction favours it too."
        return f"{measured} {prediction}, but that measured {self._speed(row)}."

    def notes(self) -> list[str]:
        """Where a prediction of the study's own runs was far out, so may all the others be."""
        workloads = [self.answer.workload] if self.answer.workload else []
        misses = [it for it in check_predictions(workloads) if abs(it.time_error) > USUAL_ERROR]
        misses.sort(key=lambda check: -abs(math.log1p(check.time_error)))
        described = [
            f"{check.rate.label.name} ({figure(check.rate.value)} samples/s, where "
            f"{figure(check.predicted_rate)} were predicted)"
            for check in misses
        ]
        if not described:
            return []
        return [
            f"The measurements contradict the predictions for {listed(described)}. The predictions "
            "of what was not measured may be as far out."
        ]

    def _speed(self, row: EstimateRow) -> str:
        assert self.answer.workload
        rate = self.answer.workload.row(row.configuration, RATE)
        time = self.answer.workload.row(row.configuration, TIME_TO_TARGET)
        speed = f"{figure(rate.value)} samples/s"
        return f"{speed} and {figure(time.value)} s to the target" if time.estimate else speed

    @cached_property
    def _configurations(self) -> dict[str, int]:
        rows = self.answer.workload.configurations if self.answer.workload else []
        return {row.config_id: row.configuration for row in rows}

    @cached_property
    def _tried_and_left_out(self) -> dict[str, LeftOut]:
        entries = self.answer.left_out
        return {it.run.config.id: it for it in entries if it.run.status not in UNFINISHED}
