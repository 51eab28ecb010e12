"""What a study will do, in tables: for `ddlbench plan`, `summary` and the first two notebooks."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ddlbench.advisor.step import Prediction
from ddlbench.analysis.tables import Table, Text, figure, group, mebibytes
from ddlbench.core.config import Config, dataset_label
from ddlbench.core.data import Data, LayerSummary, Model
from ddlbench.core.errors import InputError, one_line
from ddlbench.core.records import Record, plain
from ddlbench.implementations.descriptions import IMPLEMENTATIONS
from ddlbench.study.parameters import Study
from ddlbench.workloads import usercode
from ddlbench.workloads.catalog import DATASETS, RECIPES, SEQUENCE_LENGTH
from ddlbench.workloads.inspection import inspect
from ddlbench.workloads.sources.prepare import prepare

if TYPE_CHECKING:
    from ddlbench.launch.jobs import Job
    from ddlbench.study.plan import Plan
    from ddlbench.study.sites import Site

_AUGMENTATION = {"none": "none", "crop": "pad, crop, flip", "resized_crop": "resized crop, flip"}
_SETTINGS = (
    *("device", "threads", "precision", "compile", "steps", "epochs", "target", "lr", "lr_batch"),
    "momentum",
    *("weight_decay", "schedule", "layout", "cuts", "microbatches", "checkpoint"),
    *("deferred_batch_norm", "memory_limit", "scaling", "evals_per_epoch", "stop_at_target"),
    *("stage_data", "tuned", "tf32", "backend", "phase", "optimizer", "clip"),
    *("accumulation", "sharding", "zero_stage", "sequence_length"),
)


def datasets(plan: "Plan") -> list[Any]:
    notes = [Text(f"{name}: {note}.") for name, data in plan.data.items() for note in data.notes]
    rows = [_dataset(name, data) for name, data in plan.data.items()]
    return [Table(rows), *notes] if rows else [Text("This study needs no data.")]


def _dataset(name: str, data: Data) -> Record:
    recipe = RECIPES[data.recipe]
    lr = f"lr {recipe.lr}" + f" at batch {recipe.lr_batch}" * bool(recipe.lr_batch)
    settings = f"{recipe.optimizer}, batch {recipe.batch_size}, {lr}, momentum {recipe.momentum}"
    return {
        "dataset": name,
        "shape": "x".join(map(str, data.shape)),
        "classes": data.classes,
        "train": data.train,
        "held out": data.held_out,
        "augmentation": "its own" if data.code else _AUGMENTATION[data.augment],
        "recipe": f"{data.recipe} ({settings})",
    }


def runs(plan: "Plan") -> list[Any]:
    """A row for each configuration. Settings that all share are said once, above the table."""
    repeats = group(plan.runs, lambda spec: spec.config.id)
    configs = [specs[0].config for specs in repeats]
    values = {key: {str(getattr(c, key)) for c in configs} - {"None"} for key in _SETTINGS}
    varying = [key for key in _SETTINGS if len(values[key]) > 1]
    shared = [
        f"{key} {found.pop()}"
        for key, found in values.items()
        if len(found) == 1 and found != {"False"}
    ]
    rows = [
        {
            "implementation": config.implementation,
            "model": config.model,
            "dataset": dataset_label(config.dataset, config.synthetic),
            "workers": config.workers,
            "nodes": config.nodes,
            "global batch": config.global_batch,
            **{key: plain(config)[key] for key in varying},
            "runs": len(specs),
            "unsupported": plan.unsupported.get(config.id),
        }
        for config, specs in zip(configs, repeats, strict=True)
    ]
    return [
        Text(f"Site {plan.site.name}; {', '.join(shared)}."),
        *map(Text, plan.notes),
        Table(rows),
    ]


def model(title: str, summaries: list[LayerSummary]) -> list[Any]:
    layers = [vars(summary) for summary in summaries]
    parameters, flops, kept = (
        sum(row[k] for row in layers) for k in ("parameters", "flops", "activation_bytes")
    )
    text = (
        f"{len(layers)} layers, {parameters:,} parameters. A sample's forward pass takes "
        f"{figure(flops / 1e6)} MFLOP and keeps {figure(kept / 2**20)} MiB for the backward pass."
    )
    rows = [{key.replace("_", " "): value for key, value in row.items()} for row in layers]
    return [Text(title, "h3"), Text(text), Table(rows)]


def support() -> Table:
    """What each implementation can do, found by asking its description."""
    plain = Config(implementation="", workers=2, workers_per_node=2, batch_size=64, microbatches=2)
    trials: dict[str, Record] = {
        "fp16": {"precision": "fp16"},
        "compile": {"compile": True},
        "clip": {"clip": 1},
    }
    rows = []
    for found in IMPLEMENTATIONS.values():
        base = replace(plain, phase=found.phases[0])
        row = {"name": found.name, "engine": found.summary, "phases": ", ".join(found.phases)}
        row["across nodes"] = "no" if found.one_worker or found.one_process else "yes"
        for name, change in trials.items():
            is_used = "training" in found.phases or (name != "clip" and "inference" in found.phases)
            row[name] = ("no" if found.refusal(replace(base, **change)) else "yes") * is_used
        rows.append(row | {"its own keys": ", ".join(found.option_names)})
    return Table(rows)


def jobs(planned: list["Job"]) -> list[Any]:
    """What each job asks for, and the most that all of them can cost."""
    rows = [
        {
            "job": job.name,
            "launches": len(job.tasks),
            "nodes": job.resources.nodes,
            "devices": job.devices,
            "partition": job.partition and job.partition.name,
            "minutes": job.minutes,
            "predicted minutes": job.seconds and figure(job.seconds / 60),
        }
        for job in planned
    ]
    hours = [job.device_hours for job in planned]
    if not planned:
        return [Text("There is nothing to submit.")]
    if None in hours:
        return [
            Table(rows),
            Text("Device-hours have no bound: set timeout, or a site's time_limit."),
        ]
    return [Table(rows), Text(f"At most {_cost(sum(filter(None, hours)), planned[0].site)}.")]


def _cost(hours: float, site: "Site") -> str:
    costs = [
        f"{figure(hours)} device-hours",
        site.billing_units and f"{figure(hours * site.billing_units)} billing units",
        site.price and f"{hours * site.price:,.2f} {site.currency or 'in money'}",
    ]
    return ", ".join(cost for cost in costs if cost)


def forecast(planned: list["Job"], steps: dict[str, Prediction]) -> list[Any]:
    """What the jobs are predicted to take, and which are unlikely to get to their end."""
    timed = {job.name: (job, job.seconds) for job in planned if job.seconds}
    lines = []
    if timed:
        minutes = sum(seconds for _, seconds in timed.values()) / 60
        hours = sum(job.devices * seconds for job, seconds in timed.values()) / 3600
        which = f" for {len(timed):,} of the {len(planned):,} jobs" * (len(timed) < len(planned))
        lines.append(
            f"Predicted{which}: {figure(minutes)} minutes end to end, without queueing; "
            f"{_cost(hours, planned[0].site)}."
        )
    elif planned and not steps:
        lines.append("For a prediction, run `ddlbench advise STUDY --out DIR`, then add --out DIR.")
    for job, seconds in timed.values():
        if job.minutes and seconds > 60 * job.minutes:
            lines.append(f"WARNING: {job.name} is predicted to outlast its time limit.")
    for key, config in {s.config.id: s.config for job in planned for s in job.tasks}.items():
        if key in steps and not steps[key].fits:
            lines.append(
                f"WARNING: {config.implementation} on {config.workers}, with {config.model} at "
                f"batch {config.global_batch:,}, is unlikely to fit in memory: a worker is "
                f"predicted to need {mebibytes(steps[key].memory_bytes)} MiB."
            )
    return [*map(Text, lines)]


def summarise(study: Study) -> tuple[str, list[LayerSummary]]:
    """A title and the layers of the study's first model. A named dataset lends only its shape."""
    entry, reference = study.datasets[0], study.models[0]
    data = DATASETS.get(entry) or prepare(entry, None, Path("data"), None)
    data = data.in_sequences(SEQUENCE_LENGTH) if data.kind == "tokens" else data
    model = Model(Path(reference).name, usercode.locate(reference) if ":" in reference else None)
    try:
        return f"{model.name} on {Path(entry).name}", inspect(model, data).summary()
    except InputError:
        raise
    except Exception as error:
        raise InputError(one_line(error)) from None
