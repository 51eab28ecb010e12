"""Learning curves: the held-out score and the training loss, against time and against samples."""

from collections.abc import Sequence
from statistics import mean
from typing import Literal

from ddlbench.analysis import statistics
from ddlbench.analysis.charts import lines
from ddlbench.analysis.figures import ChartRow, Figure, rounded
from ddlbench.analysis.labels import Label
from ddlbench.analysis.result_tables import ResultTables
from ddlbench.analysis.results import StoredRun
from ddlbench.analysis.runs_table import NOT_SHOWN, split_runs
from ddlbench.core.outcomes import CurvePoint

#: The point that each repeat recorded at one evaluation.
Evaluation = Sequence[CurvePoint]
_Axis = Literal["seconds", "samples"]
_SUBTITLE = "Means of the repeats, with 95% bands. A dotted line is the target."


def figures(tables: ResultTables) -> list[Figure]:
    """These read the runs table, because a run that was cut off has a curve but no estimates."""
    runs = tables.runs[tables.runs["configuration"] != NOT_SHOWN]
    runs = runs[runs["metric"].notna()].sort_values("configuration", kind="stable")
    labels = runs.drop_duplicates("configuration")["label"]
    by_time = []
    by_samples = []
    for label, repeats in zip(labels, split_runs(runs, "configuration"), strict=True):
        if evaluations := _shared_evaluations(repeats):
            by_time += _score_and_loss(label, repeats, evaluations, "seconds")
            by_samples += _score_and_loss(label, repeats, evaluations, "samples")
    return [
        *_draw(by_time, "Learning curves against time", "training time (s)"),
        *_draw(by_samples, "Learning curves against samples", "training samples"),
    ]


def _shared_evaluations(repeats: list[StoredRun]) -> list[Evaluation]:
    """The evaluations that every repeat reached, thinned out if there are many."""
    aligned = zip(*(run.read_curve() for run in repeats), strict=False)
    evaluations = [
        points for points in aligned if all(point.get("score") is not None for point in points)
    ]
    return [stretch[-1] for stretch in lines.in_stretches(evaluations)]


def _positions(evaluations: list[Evaluation], axis: _Axis) -> list[float]:
    return [rounded(mean(point[axis] for point in points)) for points in evaluations]


def _score_and_loss(
    label: Label, repeats: list[StoredRun], evaluations: list[Evaluation], axis: _Axis
) -> list[ChartRow]:
    metric = repeats[0].metric
    target = repeats[0].config.target
    scale = 100 if metric == "accuracy" else 1
    heading = "held-out accuracy (%)" if metric == "accuracy" else f"held-out {metric}"
    scores = [
        statistics.mean_score([point["score"] for point in points], metric).times(scale)
        for points in evaluations
    ]
    score_line = lines.line(label, repeats, _positions(evaluations, axis), scores, heading)
    score_line["target"] = None if target is None else target * scale
    trained = [points for points in evaluations if points[0]["step"]]
    if not trained:
        return [score_line]
    losses = [statistics.mean([point["train_loss"] for point in points]) for points in trained]
    xs = _positions(trained, axis)
    return [score_line, lines.line(label, repeats, xs, losses, "training loss")]


def _draw(rows: list[ChartRow], title: str, x: str) -> list[Figure]:
    return lines.draw(rows, title=title, subtitle=_SUBTITLE, x=x, y=None, columns=2)
