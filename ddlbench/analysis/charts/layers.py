"""How a model's compute, weights and activations are spread over its layers."""

from collections.abc import Sequence

import altair as alt

from ddlbench.analysis.figures import ChartRow, Figure, Panel, in_panels
from ddlbench.core.data import LayerSummary

_COLOURS = {"compute": "#332288", "weights": "#882255", "activations": "#44AA99"}


def along_the_model(layers: Sequence[LayerSummary], title: str) -> Figure:
    amounts_of = {
        "compute": [layer.flops for layer in layers],
        "weights": [layer.parameters for layer in layers],
        "activations": [layer.activation_bytes for layer in layers],
    }
    rows: list[ChartRow] = [
        {
            **Panel(model="", dataset="", panel=what),
            "what": what,
            "layer": layer.layer,
            "name": layer.name,
            "amount": amount,
            "share": amount / total,
        }
        for what, amounts in amounts_of.items()
        if (total := sum(amounts))
        for layer, amount in zip(layers, amounts, strict=True)
    ]
    colours = alt.Scale(domain=list(_COLOURS), range=list(_COLOURS.values()))
    tooltip = ["name:N", alt.Tooltip("amount:Q", format=","), alt.Tooltip("share:Q", format=".1%")]
    bars = alt.Chart().mark_bar()
    bars = bars.encode(
        x=alt.X("layer:O", axis=alt.Axis(labelAngle=0, labelOverlap=True)),
        y=alt.Y("share:Q", title="share", axis=alt.Axis(format="%", tickCount=3)),
        color=alt.Color("what:N", legend=None, scale=colours),
        tooltip=tooltip,
    )
    return in_panels(
        [bars],
        rows,
        f"Compute, weights and activations by layer: {title}",
        "Each bar is a layer's share of the whole model.",
        height=70,
        shared_axis="x",
    )
