"""Each configuration's predicted throughput beside its measured one, with their tables."""

from collections.abc import Sequence

import altair as alt

from ddlbench.analysis import predictions
from ddlbench.analysis.charts import points
from ddlbench.analysis.figures import (
    NARROW_WIDTH,
    Figure,
    cut_off_remark,
    estimate_tooltip,
    in_panels,
    interval_dashes,
    legend_selection,
    rounded,
    with_upper_ends,
)
from ddlbench.analysis.labels import joined
from ddlbench.analysis.predictions import CheckedPrediction, signed_percent
from ddlbench.analysis.result_tables import ResultTables
from ddlbench.analysis.tables import Table, Text

_SUBTITLE = (
    "Measured rates are geometric means, with 95% intervals. Predictions use only the profile.\n"
    "The figure on the right is the error of the predicted step time."
)


def section(workloads: Sequence[ResultTables]) -> list[Text | Figure | Table]:
    """The workloads may come from several analyses, and are shown in this order."""
    if not (checked := predictions.check_predictions(workloads)):
        return []
    return [predictions.summary(checked), _draw(checked), *predictions.tables(checked)]


def _draw(checked: Sequence[CheckedPrediction]) -> Figure:
    rows = [
        points.point(
            check.rate,
            detail=check.rate.label.origin,
            name=check.rate.label.name,
            predicted=rounded(check.predicted_rate),
            error=signed_percent(check.time_error),
        )
        for check in checked
    ]
    rows = with_upper_ends(rows)
    x = "samples/s"
    pick = legend_selection("kind")
    kinds = ["measured", "predicted"]
    legend = alt.Legend(title=None)
    predicted_tooltip = alt.Tooltip("predicted:Q", format=",.4~r")
    base = alt.Chart().encode(y=alt.Y("name:N", title=None, sort=None))
    both = base.transform_calculate(measured="datum.value")
    both = both.transform_fold([*kinds], ["kind", "figure"]).transform_filter(pick)
    marks = (
        both.mark_point(size=70, opacity=1)
        .add_params(pick)
        .encode(
            x=alt.X("figure:Q", title=x, axis=alt.Axis(tickCount=6)),
            color=alt.Color("kind:N", legend=legend).scale(
                domain=kinds, range=["#333333", "#D55E00"]
            ),
            fill=alt.Fill("kind:N", legend=legend).scale(
                domain=kinds, range=["#333333", "transparent"]
            ),
            shape=alt.Shape("kind:N", legend=legend).scale(
                domain=kinds, range=["circle", "diamond"]
            ),
            tooltip=[*estimate_tooltip("measured"), predicted_tooltip, "error:N"],
        )
    )
    measured = base.transform_calculate(kind="'measured'").transform_filter(pick)
    intervals = measured.transform_filter("isValid(datum.low)")
    intervals = intervals.mark_rule(color="#333333", strokeDash=interval_dashes())
    errors = base.mark_text(align="left", dx=12).encode(x=alt.value("width"), text="error:N")
    layers = [intervals.encode(x=alt.X("low:Q", title=x), x2=alt.X2("upper:Q")), marks, errors]
    title = "Predicted beside measured throughput"
    subtitle = joined(_SUBTITLE, cut_off_remark(rows), separator=" ")
    return in_panels(layers, rows, title, subtitle, height=alt.Step(20), width=NARROW_WIDTH)
