"""What is said of inference: latency beside accuracy, and the precisions side by side.

Precisions are different work, so they are never ranked together. They are only compared, with
`pytorch` in fp32.
"""

import math
from collections.abc import Sequence

from ddlbench.analysis import labels, windows
from ddlbench.analysis.contrasts import Contrasts
from ddlbench.analysis.estimates import LATENCIES, SCORE, SPEED_UP, EstimateRow
from ddlbench.analysis.labels import counted, joined
from ddlbench.analysis.result_tables import ResultTables
from ddlbench.analysis.results import StoredRun
from ddlbench.analysis.statistics import Estimate
from ddlbench.analysis.tables import Cell, Number, Table, Text, figure, with_interval
from ddlbench.core.lossy import has_lossy_outputs
from ddlbench.core.options import INFERENCE, PRECISION, Role
from ddlbench.implementations import engine_keys
from ddlbench.implementations.descriptions import BASELINE

_MEDIAN = LATENCIES[50]


def loss_of_precision(run: StoredRun) -> str | None:
    """The remark that goes beside the figures of inference in any precision but fp32."""
    if not has_lossy_outputs(run.config):
        return None
    if (share := run.outcome.get("int8_share")) is None:
        return f"{run.config.precision} is lossy"
    return f"int8 is lossy, and covers {share:.0%} of the convolutions and matrix products"


def batch_per_worker(run: StoredRun) -> int:
    """A latency is that of so many samples. Under strong scaling, more workers each get fewer."""
    return math.ceil(run.config.global_batch / run.config.workers)


def paragraph(tables: ResultTables, rate: EstimateRow) -> str:
    """About one configuration. `tables` are those of the whole report."""
    run = rate.first_run
    latency = tables.row(rate.configuration, _MEDIAN).estimate
    baseline = _baseline(_alike(tables, rate))
    parts: list[str | None] = []
    if latency:
        batch = f"a batch of {counted(batch_per_worker(run), 'sample')}"
        where = " on each worker" if rate.workers > 1 else ""
        parts.append(
            f"Its median latency is {figure(1000 * latency.value)} ms, for {batch}{where}."
        )
    is_other_precision = baseline is not None and baseline.workload != rate.workload
    if baseline and is_other_precision and (speed_up := _speed_up(tables, rate, baseline)):
        parts.append(
            f"Its throughput is {with_interval(speed_up)} times that of {_name(baseline)}."
        )
    parts.append(_about_score(tables, rate, baseline))
    if remark := loss_of_precision(run):
        parts.append(f"Note that {remark}.")
    if run.verified:
        parts.append("Its outputs were checked against torch's.")
    elif run.verdict:
        parts.append(f"Its outputs are not verified: {run.verified_reason}.")
    if "provider" in run.outcome:
        parts.append(engine_keys.never_run(run.config))
    return joined(*parts, separator=" ")


def _about_score(tables: ResultTables, rate: EstimateRow, baseline: EstimateRow | None) -> str:
    run = rate.first_run
    score = tables.row(rate.configuration, SCORE)
    if not score.estimate:
        reason = _why_no_score(tables.repeats(rate))
        return f"Accuracy was not measured, because {reason}." if reason else ""
    text = f"Its held-out {run.metric} is {_score(score)}"
    if baseline and baseline.configuration != rate.configuration:
        theirs = tables.row(baseline.configuration, SCORE)
        text += f", against {_score(theirs)} for {_name(baseline)}" if theirs.estimate else ""
    return f"{text}."


def _why_no_score(repeats: Sequence[StoredRun]) -> str | None:
    return next(filter(None, (run.outcome.get("score_reason") for run in repeats)), None)


def side_by_side(tables: ResultTables) -> list[Text | Table]:
    """A table for each model and batch size that was run by an engine or in several precisions."""
    groups: dict[tuple[object, ...], list[EstimateRow]] = {}
    for rate in tables.configurations:
        if rate.label.phase == INFERENCE:
            groups.setdefault(_work(rate), []).append(rate)
    parts: list[Text | Table] = []
    for rates in groups.values():
        has_engine = any("provider" in rate.first_run.outcome for rate in rates)
        if not has_engine and len({rate.workload for rate in rates}) == 1:
            continue
        baseline = _baseline(rates)
        title = rates[0].label.heading(without=[PRECISION.name], with_origin=True)
        rows = [_table_row(tables, rate, baseline) for rate in rates]
        parts += [Text(f"Side by side: {title}", "h3"), Table(rows, f"side by side {title}")]
        if notes := _notes(tables, rates, baseline):
            parts.append(Text(notes))
    return parts


def _table_row(
    tables: ResultTables, rate: EstimateRow, baseline: EstimateRow | None
) -> dict[str, Cell]:
    run = rate.first_run
    row: dict[str, Cell] = {
        "implementation": rate.series,
        "workers": rate.workers,
        "precision": run.config.precision,
        "batch per worker": batch_per_worker(run),
    }
    for percentile in (50, 99):
        seconds = tables.row(rate.configuration, LATENCIES[percentile]).estimate
        row[f"p{percentile} ms"] = with_interval(seconds.times(1000)) if seconds else None
    row["samples/s"] = with_interval(rate.estimate)
    row["speed-up"] = with_interval(_speed_up(tables, rate, baseline)) if baseline else None
    score = tables.row(rate.configuration, SCORE)
    if score.estimate:
        is_accuracy = run.metric == "accuracy"
        value = score.value * (100 if is_accuracy else 1)
        row[str(run.metric)] = Number(_score(score), value, unit="%" if is_accuracy else "")
    unverified = "not verified" if run.lacks_verification and not rate.caveat else None
    lossy = "lossy" if has_lossy_outputs(run.config) else None
    flaws = windows.notes(tables.repeats(rate))
    row["note"] = joined(rate.caveat, unverified, lossy, *flaws, separator="; ")
    return row


def _notes(tables: ResultTables, rates: list[EstimateRow], baseline: EstimateRow | None) -> str:
    notes = [f"Speed-ups are in throughput, against {_name(baseline)}." if baseline else None]
    for rate in rates:
        run = rate.first_run
        if provider := run.outcome.get("provider"):
            engine = run.outcome.get("engine") or rate.implementation
            notes += [f"{engine} ran on its {provider}.", engine_keys.never_run(run.config)]
        if remark := loss_of_precision(run):
            notes.append(f"For {rate.implementation}, {remark}.")
        if reason := _why_no_score(tables.repeats(rate)):
            notes.append(f"Accuracy was not measured, because {reason}.")
    return joined(*dict.fromkeys(notes), separator=" ")


def _work(rate: EstimateRow) -> tuple[object, ...]:
    """Everything that makes a workload, except for the precision."""
    run = rate.first_run
    names = labels.setting_names([run.config], Role.SUBJECT, Role.WORKLOAD)
    names = [name for name in names if name not in ("implementation", PRECISION.name)]
    settings = labels.settings_of(run.config, names)
    return run.study, run.site, run.outcome.get("platform_id"), *settings.items()


def _alike(tables: ResultTables, rate: EstimateRow) -> list[EstimateRow]:
    work, label = _work(rate), rate.label
    same_model = (it for it in tables.configurations if it.label.model == label.model)
    return [other for other in same_model if _work(other) == work]


def _baseline(rates: Sequence[EstimateRow]) -> EstimateRow | None:
    """`pytorch` in fp32, or else whatever the other runs in fp32 are measured against."""
    in_fp32 = [
        it for it in rates if it.is_own_reference and it.first_run.config.precision == "fp32"
    ]
    return in_fp32[0] if in_fp32 else None


def _name(baseline: EstimateRow) -> str:
    return f"{BASELINE if baseline.implementation == BASELINE else baseline.label.name} in fp32"


def _speed_up(tables: ResultTables, rate: EstimateRow, baseline: EstimateRow) -> Estimate | None:
    """A configuration that is not ranked, as after a failed check, gets none."""
    if not rate.rank:
        return None
    if rate.workload == baseline.workload:
        return tables.row(rate.configuration, SPEED_UP).estimate
    return Contrasts([rate.sample, baseline.sample]).between(0, 1).ratio()


def _score(score: EstimateRow) -> str:
    """It has more digits than in training, because quantisation changes it only a little."""
    value = score.value
    return f"{value:.2%}" if score.first_run.metric == "accuracy" else f"{value:.4g}"
