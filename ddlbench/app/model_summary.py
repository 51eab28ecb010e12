"""A model's layers, for `ddlbench summary` and the second notebook."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ddlbench.analysis.tables import Table, Text, figure
from ddlbench.core.data import LayerSummary
from ddlbench.core.errors import InputError, one_line
from ddlbench.core.options import BY_BLOCKS
from ddlbench.study.parameters import Study
from ddlbench.study.plan import Plan
from ddlbench.study.subjects import Choice, Subjects
from ddlbench.workloads.catalog import DATASETS, USUAL_DATASETS

#: The study keys that change what a model is given, or what its layers are.
_KEYS_OF_THE_INPUT = (
    "columns",
    "objective",
    "sequence_length",
    "tokenizer",
    "lora",
    "cutter",
    "trust_remote_code",
)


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
    study = Study(models=[model_entry], **keys)
    subjects = Subjects(study, Path("data"), folder=None)
    usual_dataset = "tokens" if subjects.takes_text(model_entry) else "cifar10"
    usual_dataset = USUAL_DATASETS.get(model_entry, usual_dataset)
    (dataset_entry,) = Study(datasets=[dataset_entry or usual_dataset]).datasets
    choice = Choice(
        model=model_entry,
        dataset=dataset_entry,
        synthetic="noise" if dataset_entry in DATASETS else None,
        sequence_length=study.sequence_length[0] if study.sequence_length else None,
        pretrained=False,
        lora=study.lora[0] if study.lora else None,
    )
    subject = subjects.of(choice)
    model, data = subject.model, subject.data
    if subject.misfit:
        raise InputError(subject.misfit)
    try:
        inspection = inspect(model, data)
        if study.cutter:
            by_blocks = study.cutter[0] == BY_BLOCKS
            inspection.workload = inspection.workload.with_model(is_cut_by_blocks=by_blocks)
        layers = inspection.summary()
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
