"""What a plan will do, in tables: for `ddlbench plan`, the first notebook and the front end."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from ddlbench.advisor.step import Prediction
from ddlbench.analysis.tables import Table, Text, figure, mebibytes
from ddlbench.core import script
from ddlbench.core.config import Config, Value, dataset_label, role_of
from ddlbench.core.data import Data
from ddlbench.core.options import OPTIONS, TRAINING, Role
from ddlbench.core.tasks import ModelTask, Resources, RunTask
from ddlbench.implementations.descriptions import IMPLEMENTATIONS
from ddlbench.launch.jobs import Job
from ddlbench.study.parameters import Study
from ddlbench.study.plan import Plan
from ddlbench.study.search_space import SearchPlan
from ddlbench.study.sites import Site

_AUGMENTATIONS = {"none": "none", "crop": "pad, crop, flip", "resized_crop": "resized crop, flip"}
#: The table of runs shows these settings in other words, or has no use for them.
_UNLISTED = ("workers", "workers_per_node", "batch_size", "data_fingerprint", "model_fingerprint")


def datasets(plan: Plan) -> list[Text | Table]:
    """A row for each dataset, with the settings that the study's runs use on it."""
    # Models may be given one dataset in different shapes, and each of those has a row.
    forms: dict[tuple[str, str], Data] = {}
    configs: dict[tuple[str, str], list[Config]] = {}
    for task in plan.space if isinstance(plan, SearchPlan) else plan.runs:
        if isinstance(task, ModelTask):
            key = (task.config.data_label, task.data.fingerprint)
            forms[key] = task.data
            configs.setdefault(key, []).append(task.config)
    if not forms:
        has_script = script.NAME in plan.study.implementations
        return [
            Text("The script reads its own data." if has_script else "This study needs no data.")
        ]
    table = Table([_dataset_row(key[0], data, configs[key]) for key, data in forms.items()])
    notes = [f"{label}: {note}." for (label, _), data in forms.items() for note in data.notes]
    return [table, *map(Text, dict.fromkeys(notes))]


def _dataset_row(label: str, data: Data, configs: list[Config]) -> dict[str, str | int | None]:
    is_regression = data.metric == "rmse" and not data.code
    return {
        "dataset": label,
        "shape": "x".join(map(str, data.shape)),
        "classes": None if is_regression else data.classes,
        "targets": data.classes if is_regression else None,
        "train": data.train,
        "held out": data.held_out,
        "augmentation": "its own" if data.code else _AUGMENTATIONS[data.augment],
        "settings": _settings_in_use(configs),
    }


def _settings_in_use(configs: list[Config]) -> str:
    """As in "sgd, batch 32 or 64, lr 0.1, momentum 0.9, weight decay 0"."""
    batch = "batch " + _either(
        f"{config.batch_size}{' per worker' if config.scaling == 'weak' else ''}"
        for config in configs
    )
    training = [config for config in configs if config.phase == TRAINING]
    if not training:
        return batch
    settings = [
        _either(config.optimizer for config in training),
        batch,
        "lr " + _either(f"{config.peak_lr:g}" for config in training),
        "momentum " + _either(f"{config.momentum:g}" for config in training),
        "weight decay " + _either(f"{config.weight_decay:g}" for config in training),
    ]
    return ", ".join(settings)


def _either(values: Iterable[str]) -> str:
    return " or ".join(dict.fromkeys(values))


def runs(plan: Plan) -> list[Text | Table]:
    """A row for each configuration. The settings that all of them share are stated above it."""
    if isinstance(plan, SearchPlan):
        return _search_space(plan)
    configs = {task.config.id: task.config for task in plan.runs}
    run_counts = Counter(task.config.id for task in plan.runs)
    settings = {config_id: _listed_settings(config) for config_id, config in configs.items()}
    values = _values_in_use(configs.values())
    varying = [name for name, seen in values.items() if len(seen) > 1]
    shared = [
        f"{name} {min(seen)}"
        for name, seen in values.items()
        if len(seen) == 1 and seen != {"False"}
    ]
    rows = [
        {
            "implementation": config.implementation,
            "model": config.model,
            "dataset": dataset_label(config.dataset, config.synthetic),
            "workers": config.workers,
            "nodes": config.nodes,
            "global batch": None if script.ignores(config, "batch_size") else config.global_batch,
            **{name: settings[config_id].get(name) for name in varying},
            "runs": run_counts[config_id],
            "unsupported": plan.unsupported.get(config_id),
        }
        for config_id, config in configs.items()
    ]
    heading = Text(f"Site {plan.site.name}; {', '.join(shared)}.")
    return [heading, *map(Text, plan.notes), Table(rows)]


def _values_in_use(configs: Iterable[Config]) -> dict[str, set[str]]:
    """The values of each listed setting. Being off is a value too, as in `compression: none`,
    unless that implementation never uses the setting in that phase."""
    alike: dict[tuple[str, str], list[dict[str, Value]]] = defaultdict(list)
    for config in configs:
        alike[config.implementation, config.phase].append(_listed_settings(config))
    values: dict[str, set[str]] = defaultdict(set)
    for group in alike.values():
        for name in dict.fromkeys(name for listed in group for name in listed):
            values[name].update(str(listed.get(name)) for listed in group)
    return values


def _search_space(plan: SearchPlan) -> list[Text | Table]:
    """A row for each implementation, with the values that the search may give its keys."""
    possible, reasons = defaultdict(list), defaultdict(list)
    for task in plan.space:
        possible[task.config.implementation].append(task.config)
    for config, reason in plan.passed_over:
        reasons[config.implementation].append(reason)
    rows = []
    for name in dict.fromkeys([*possible, *reasons]):
        configs = possible[name]
        keys = IMPLEMENTATIONS[name].option_names
        varied = [key for key in keys if len({str(it.settings().get(key)) for it in configs}) > 1]
        rows.append(
            {
                "implementation": name,
                "workers": ", ".join(map(str, sorted({config.workers for config in configs}))),
                "configurations": len(configs),
                "searched keys": ", ".join(varied),
                "why none": None if configs else reasons[name][0],
            }
        )
    heading = Text(
        f"Site {plan.site.name}. The search chooses among {len(plan.space):,} configurations, and "
        f"uses at most {_cost(plan.study.budget / 3600, plan.site)}. Another "
        f"{len(plan.passed_over):,} cannot be run or ranked."
    )
    return [heading, *map(Text, plan.notes), Table(rows)]


def _listed_settings(config: Config) -> dict[str, Value]:
    """The phase, and the other settings that this configuration uses and that have no column."""
    listed: dict[str, Value] = {"phase": config.phase}
    for name, value in config.settings().items():
        option = OPTIONS.get(name)
        is_ignored = option and option.multiplies and config.phase not in option.phases
        is_ignored = is_ignored or script.ignores(config, name)
        has_a_column = name in _UNLISTED or role_of(name) is Role.SUBJECT
        if value is not None and not (is_ignored or has_a_column):
            listed[name] = value
    return listed


def jobs(planned: Sequence[Job], study: Study | None = None) -> list[Text | Table]:
    """What each job asks for, and the most that all of them can cost."""
    if not planned:
        return [cost_bound(planned)]
    rows = [
        {
            "job": job.name,
            "tasks": len(job.tasks),
            "nodes": job.resources.nodes,
            "devices": job.devices,
            "partition": job.partition.name if job.partition else None,
            "minutes": job.minutes,
            "predicted minutes": figure(job.seconds / 60) if job.seconds else None,
        }
        for job in planned
    ]
    return [Table(rows), *_limits_before_timeout(planned), cost_bound(planned, study)]


def _limits_before_timeout(planned: Sequence[Job]) -> list[Text]:
    if any(job.minutes and 60 * job.minutes < (job.tasks[0].timeout or 0) for job in planned):
        return [
            Text(
                "Some jobs end before the study's timeout, because the site's time_limit or the "
                "partition's limit is shorter."
            )
        ]
    return []


def cost_bound(planned: Sequence[Job], study: Study | None = None) -> Text:
    if not planned:
        return Text("There is nothing to submit.")
    limits = [job.device_hours for job in planned if job.device_hours is not None]
    if len(limits) < len(planned):
        return Text("Device-hours have no bound: set timeout, or a site's time_limit.")
    bound = _cost(sum(limits), planned[0].site)
    if any(isinstance(task, RunTask) and task.save_every for job in planned for task in job.tasks):
        return Text(
            f"At most {bound} for these jobs. With save_every, more jobs follow until the runs end."
        )
    if study and study.has_auto_repeats:
        return Text(f"At most {bound} for these jobs. With repeats: auto, more jobs may follow.")
    return Text(f"At most {bound}.")


def typical_jobs(planned: Sequence[Job]) -> list[Job]:
    """One job for each allocation and Python environment. The others' scripts are much alike."""
    typical: dict[tuple[Resources, str | None], Job] = {}
    for job in planned:
        implementation = job.tasks[0].config.implementation
        environment = implementation if implementation in job.site.environments else None
        if not job.tasks[0].is_preparation:
            typical.setdefault((job.resources, environment), job)
    return list(typical.values())


def forecast(planned: Sequence[Job], predictions: Mapping[str, Prediction]) -> list[Text]:
    """How long the jobs should take, and which may not finish. `predictions` are by config id."""
    predicted = [(job, job.seconds) for job in planned if job.seconds]
    lines = []
    if predicted:
        minutes = sum(seconds for _, seconds in predicted) / 60
        device_hours = sum(job.devices * seconds for job, seconds in predicted) / 3600
        heading = "Predicted"
        if len(predicted) < len(planned):
            heading += f" for {len(predicted):,} of the {len(planned):,} jobs"
        lines.append(
            f"{heading}: {figure(minutes)} minutes end to end, without queueing; "
            f"{_cost(device_hours, planned[0].site)}."
        )
    elif not predictions and not all(script.is_script(job.tasks[0].config) for job in planned):
        lines.append("For a prediction, run `ddlbench advise STUDY --out DIR`, then add --out DIR.")
    for job, seconds in predicted:
        if job.minutes and seconds > 60 * job.minutes:
            lines.append(f"WARNING: {job.name} is predicted to outlast its time limit.")
    configs = {task.config.id: task.config for job in planned for task in job.tasks}
    for config_id, config in configs.items():
        prediction = predictions.get(config_id)
        if prediction and not prediction.fits:
            lines.append(
                f"WARNING: {config.implementation} on {config.workers}, with {config.model} at "
                f"batch {config.global_batch:,}, is unlikely to fit in memory: it is predicted to "
                f"need {mebibytes(prediction.memory_bytes)} MiB per worker."
            )
    return [Text(line) for line in lines]


def _cost(device_hours: float, site: Site) -> str:
    costs = [f"{figure(device_hours)} device-hours"]
    if site.billing_units:
        costs.append(f"{figure(device_hours * site.billing_units)} billing units")
    if site.price:
        costs.append(f"{device_hours * site.price:,.2f} {site.currency or 'in money'}")
    return ", ".join(costs)
