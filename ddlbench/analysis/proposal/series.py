"""Which of a workload's configurations stands for each size in a proposal."""

from collections.abc import Sequence

from ddlbench.analysis import labels, learning
from ddlbench.analysis.answer import Answer
from ddlbench.analysis.estimates import RATE, EstimateRow
from ddlbench.analysis.result_tables import ResultTables
from ddlbench.core.errors import InputError


def chosen_configuration(answers: Sequence[Answer], start: str) -> EstimateRow:
    rows = [row for it in answers if it.workload for row in it.workload.configurations]
    matches = {row.config_id: row for row in rows if row.config_id.startswith(start)}
    if len(matches) != 1:
        problem = "starts several ids" if matches else "is no configuration with a finished run"
        choices = [f"{row.config_id} ({row.label.name})" for row in matches.values() or rows]
        raise InputError(f"config: {start} {problem}; choose from {labels.listed(choices, 'or')}")
    (row,) = matches.values()
    if not row.rank:
        raise InputError(f"config: {row.label.name} is no evidence of scaling: {row.caveat}")
    return row


def rows_by_size(
    answer: Answer, workload: ResultTables, chosen: EstimateRow | None
) -> tuple[list[EstimateRow], str | None]:
    """The sizes of one series. After a search, they are the best that it found of each size."""
    if chosen:
        return _of_series(workload, chosen), None
    fastest = min(workload.ranked, key=lambda row: row.first_run.is_lossy)
    best = workload.row((answer.recommended or fastest).configuration, RATE)
    if answer.repeating.is_autotuned:
        is_stale = learning.is_stale(best.first_run)
        rows = [it for it in workload.ranked if is_stale or not learning.is_stale(it.first_run)]
        rows = [it for it in rows if best.first_run.is_lossy or not it.first_run.is_lossy]
        return _one_of_each_size([best, *rows]), None
    contenders = {row.configuration for row in answer.contenders}
    others = [it for it in workload.ranked if it.configuration in contenders]
    # They are in the order of throughput, which does not speak for a lossy one.
    for row in [best, *sorted(others, key=lambda it: it.first_run.is_lossy)]:
        rows = _of_series(workload, row)
        if sum(bool(it.rank) for it in rows) > 1:
            is_other = all(it.configuration != best.configuration for it in rows)
            remark = f"The study recommends {best.label.name}, which has no other size."
            return rows, remark if is_other else None
    return _of_series(workload, best), None


def _of_series(workload: ResultTables, member: EstimateRow) -> list[EstimateRow]:
    """Where the series has no run on one worker, the serial program stands in."""
    unranked = [row for row in workload.rows(RATE) if not row.rank]
    rows = [row for row in (*workload.ranked, *unranked) if row.series == member.series]
    baseline = [row for row in workload.baselines if row.is_own_reference]
    if member.first_run.is_lossy:
        # One worker compresses nothing, so its run belongs to the series without compression.
        alike = [row for row in workload.ranked if row.implementation == member.implementation]
        rows += [row for row in alike if row.workers == 1]
    return _one_of_each_size([member, *rows, *baseline])


def _one_of_each_size(rows: Sequence[EstimateRow]) -> list[EstimateRow]:
    by_size = {row.workers: row for row in reversed(rows)}
    return [by_size[workers] for workers in sorted(by_size)]
