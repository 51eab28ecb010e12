"""A model's layers, for `ddlbench summary` and the second notebook."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ddlbench.analysis.tables import Table, Text, figure
from ddlbench.core.data import LayerSummary
from ddlbench.core.errors import InputError, one_line
from ddlbench.study.configurations import at_length, models_of
from ddlbench.study.parameters import Study
from ddlbench.study.plan import Plan
from ddlbench.workloads import channels
from ddlbench.workloads.catalog import DATASETS, LANGUAGE_MODELS
from ddlbench.workloads.sources.prepare import prepare

#: The study keys that change what a model is given.
_KEYS_OF_THE_INPUT = ("columns", "objective", "sequence_length")


def of_plan(plan: Plan) -> list[Any]:
    """A text, a chart and a table for each model and dataset of a plan that has summaries."""
    from ddlbench.analysis.charts import along_the_model  # This imports Altair.

    parts: list[Any] = []
    for (model, dataset), layers in plan.summaries.items():
        title = f"{model} on {dataset}"
        parts.append(Text(title, "h3"))
        if isinstance(layers, str):
            parts.append(Text(layers))
        else:
            parts += [_totals(layers), along_the_model(layers, title), _table(layers, title)]
    return parts


def of_one(
    model_entry: str, dataset_entry: str | None, keys: Mapping[str, Any] | None = None
) -> list[Text | Table]:
    """A text and a table for one model. Only the shape of a named dataset is used."""
    from ddlbench.workloads.inspection import inspect  # This imports torch.

    keys = keys or {}
    if unused := [key for key in keys if key not in _KEYS_OF_THE_INPUT]:
        raise InputError(
            f"summary does not use {unused[0]}; it takes {', '.join(_KEYS_OF_THE_INPUT)}"
        )
    (model_entry,) = Study(models=[model_entry]).models
    usual_dataset = "tokens" if model_entry in LANGUAGE_MODELS else "cifar10"
    study = Study(models=[model_entry], datasets=[dataset_entry or usual_dataset], **keys)
    dataset_entry = study.datasets[0]
    data = DATASETS.get(dataset_entry) or prepare(
        dataset_entry, None, Path("data"), None, study.columns, study.objective
    )
    model = models_of(study)[model_entry]
    length = study.sequence_length[0] if study.sequence_length else None
    data = at_length(channels.arranged_for(model, data), length)
    try:
        layers = inspect(model, data).summary()
    except InputError:
        raise
    except Exception as error:
        raise InputError(one_line(error)) from None
    title = f"{model.name} on {Path(dataset_entry).name}"
    notes = [Text(f"{Path(dataset_entry).name}: {note}.") for note in data.notes]
    return [Text(title, "h3"), *notes, _totals(layers), _table(layers, title)]


def _totals(layers: list[LayerSummary]) -> Text:
    parameters = sum(layer.parameters for layer in layers)
    megaflops = sum(layer.flops for layer in layers) / 1e6
    kept_mebibytes = sum(layer.activation_bytes for layer in layers) / 2**20
    return Text(
        f"{len(layers)} layers, {parameters:,} parameters. The forward pass of one sample takes "
        f"{figure(megaflops)} MFLOP, and keeps {figure(kept_mebibytes)} MiB for the backward pass."
    )


def _table(layers: list[LayerSummary], title: str) -> Table:
    return Table(
        [{name.replace("_", " "): value for name, value in vars(it).items()} for it in layers],
        f"layers of {title}",
    )
