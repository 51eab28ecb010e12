"""The chart of the answer: each configuration's speed as a share of the leader's."""

from collections.abc import Sequence

import altair as alt

from ddlbench.analysis.answer import Answer
from ddlbench.analysis.answer_text import goal_of
from ddlbench.analysis.decision import FASTER
from ddlbench.analysis.estimates import TIME_TO_TARGET
from ddlbench.analysis.figures import (
    NARROW_WIDTH,
    ChartRow,
    Figure,
    by_series,
    estimate_tooltip,
    in_panels,
    panel_of,
    rounded,
)
from ddlbench.analysis.labels import joined
from ddlbench.analysis.statistics import Estimate
from ddlbench.analysis.tables import figure

#: The slower ones are left to the tables.
MOST_RANKED = 20
#: An interval is drawn only up to here, because a very wide one would squeeze all the others.
_AXIS_LIMIT = 200
_X = "speed (% of the fastest)"
_SUBTITLE = (
    "An interval that ends below 100% is slower, and one within the grey margin is equivalent.\n"
    "The intervals are those of the ratio to the fastest, with 95% confidence."
)


def figures(answers: Sequence[Answer]) -> list[Figure]:
    rows = [row for answer in answers if len(answer.contenders) > 1 for row in _rows(answer)]
    return [_draw(rows)] if rows else []


def _rows(answer: Answer) -> list[ChartRow]:
    decision = answer.decision
    assert decision
    is_timed = answer.measure == TIME_TO_TARGET
    basis = f"by time to {goal_of(answer)}" if is_timed else "by throughput"
    count = len(decision.order)
    shown = f"the best {MOST_RANKED} of {count:,}" if count > MOST_RANKED else None
    rows = []
    for index in decision.order[:MOST_RANKED]:
        row = answer.contenders[index]
        share, verdict = Estimate(100), "the fastest"
        if lead := decision.leads.get(index):
            share = Estimate(100 / lead.ratio.value, 100 / lead.ratio.high, 100 / lead.ratio.low)
            verdict = "slower" if lead.verdict == FASTER else lead.verdict
        rows.append(
            {
                **panel_of(row.label, joined(basis, shown, row.label.origin)),
                "implementation": row.implementation,
                "series": row.implementation,
                "name": row.label.name,
                "repeats": row.finished,
                "value": rounded(share.value),
                "low": rounded(share.low),
                "high": rounded(share.high),
                "measured": f"{figure(row.value)} {'s' if is_timed else 'samples/s'}",
                "verdict": verdict,
                "margin": rounded(decision.margin),
            }
        )
    return rows


def _draw(rows: list[ChartRow]) -> Figure:
    colour, shape, _ = by_series(rows)
    # The names are on the axis, so there is no legend.
    colour, shape = colour.legend(None), shape.legend(None)
    base = alt.Chart().encode(y=alt.Y("name:N", title=None, sort=None))
    leader = alt.Chart().transform_filter("datum.verdict == 'the fastest'")
    band = leader.transform_calculate(
        least="100 / (1 + datum.margin)", most="100 * (1 + datum.margin)"
    )
    # The first layer that has names decides their order, so it must have the leader's too.
    intervals = base.transform_calculate(
        start="isValid(datum.low) ? datum.low : datum.value",
        end=f"isValid(datum.high) ? min(datum.high, {_AXIS_LIMIT}) : datum.value",
    )
    tooltip = [*estimate_tooltip(_X), "measured:N", "verdict:N"]
    layers = [
        band.mark_rect(color="#e8e8e8").encode(x=alt.X("least:Q", title=_X), x2="most:Q"),
        leader.mark_rule(color="#999999").encode(x=alt.X("value:Q", title=_X)),
        intervals.mark_rule(strokeWidth=2).encode(
            x=alt.X("start:Q", title=_X), x2="end:Q", color=colour
        ),
        # The dots lie on top, or else their intervals would hide them from the pointer.
        base.mark_point(filled=True, size=80, opacity=1).encode(
            x=alt.X("value:Q", title=_X), color=colour, shape=shape, tooltip=tooltip
        ),
    ]
    subtitle = _SUBTITLE
    if any(row["high"] > _AXIS_LIMIT for row in rows):
        subtitle += f" They are cut off at {_AXIS_LIMIT}%."
    return in_panels(layers, rows, "Ranking", subtitle, height=alt.Step(24), width=NARROW_WIDTH)
