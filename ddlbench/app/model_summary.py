"""A model's layers, for `ddlbench summary` and the second notebook."""

from pathlib import Path
from typing import Any

from ddlbench.analysis.tables import Table, Text, figure
from ddlbench.core.data import LayerSummary
from ddlbench.core.errors import InputError, one_line
from ddlbench.study.configurations import models_of
from ddlbench.study.parameters import Study
from ddlbench.study.plan import Plan
from ddlbench.workloads.catalog import DATASETS, LANGUAGE_MODELS, SEQUENCE_LENGTH
from ddlbench.workloads.sources.prepare import prepare


def of_plan(plan: Plan) -> list[Any]:
    """A text, a chart and a table for each model and dataset of a plan."""
    from ddlbench.analysis.charts import along_the_model  # This imports Altair.

    parts: list[Any] = []
    for (model, dataset), inspection in plan.inspections.items():
        title = f"{model} on {dataset}"
        parts.append(Text(title, "h3"))
        if isinstance(inspection, str):
            parts.append(Text(inspection))
            continue
        try:
            layers = inspection.summary()
        except Exception as error:  # This is a user's model. Its runs will report the fault.
            parts.append(Text(f"No summary: {one_line(error)}"))
        else:
            parts += [_totals(layers), along_the_model(layers, title), _table(layers)]
    return parts


def of_one(model_entry: str, dataset_entry: str | None) -> list[Text | Table]:
    """A text and a table for one model. Only the shape of a named dataset is used."""
    from ddlbench.workloads.inspection import inspect  # This imports torch.

    (model_entry,) = Study(models=[model_entry]).models
    usual_dataset = "tokens" if model_entry in LANGUAGE_MODELS else "cifar10"
    study = Study(models=[model_entry], datasets=[dataset_entry or usual_dataset])
    dataset_entry = study.datasets[0]
    data = DATASETS.get(dataset_entry) or prepare(dataset_entry, None, Path("data"), None)
    if data.kind == "tokens":
        data = data.in_sequences(SEQUENCE_LENGTH)
    model = models_of(study)[model_entry]
    try:
        layers = inspect(model, data).summary()
    except InputError:
        raise
    except Exception as error:
        raise InputError(one_line(error)) from None
    title = f"{model.name} on {Path(dataset_entry).name}"
    return [Text(title, "h3"), _totals(layers), _table(layers)]


def _totals(layers: list[LayerSummary]) -> Text:
    parameters = sum(layer.parameters for layer in layers)
    megaflops = sum(layer.flops for layer in layers) / 1e6
    kept_mebibytes = sum(layer.activation_bytes for layer in layers) / 2**20
    return Text(
        f"{len(layers)} layers, {parameters:,} parameters. The forward pass of one sample takes "
        f"{figure(megaflops)} MFLOP, and keeps {figure(kept_mebibytes)} MiB for the backward pass."
    )


def _table(layers: list[LayerSummary]) -> Table:
    return Table(
        [{name.replace("_", " "): value for name, value in vars(it).items()} for it in layers]
    )
