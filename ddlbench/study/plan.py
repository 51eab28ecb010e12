"""A study made concrete: its data, its models, and a spec for every launch."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from ddlbench import records
from ddlbench.errors import InputError, Unsupported, one_line
from ddlbench.implementations.descriptions import IMPLEMENTATIONS
from ddlbench.records import Record
from ddlbench.resources import commit
from ddlbench.spec import Config, Data, Model, Spec, dataset_label
from ddlbench.study import expansion, launches, profiles, sites
from ddlbench.study import folder as folders
from ddlbench.study.parameters import Study
from ddlbench.workloads import usercode
from ddlbench.workloads.catalog import DATASETS, SEQUENCE_LENGTH
from ddlbench.workloads.inspection import Inspection, inspect
from ddlbench.workloads.sources.prepare import prepare


@dataclass
class Plan:
    study: Study
    site: sites.Site
    data: dict[str, Data] = field(default_factory=dict)  # by the name that results show
    workloads: dict[tuple[str, str], Inspection | str] = field(default_factory=dict)  # or why not
    specs: list[Spec] = field(default_factory=list)
    unsupported: dict[str, str] = field(default_factory=dict)  # the reason, by config id
    notes: list[str] = field(default_factory=list)
    only_profiles: bool = False  # are to be launched; the runs are only written down

    def of_kind(self, kind: str) -> list[Spec]:
        return [spec for spec in self.specs if spec.kind == kind]

    def save(self, folder: Path) -> None:
        """Write the specs, and the outcome of what cannot be done. Finished runs stay."""
        folders.snapshot_worker(folder)
        for spec in self.specs:
            task = folder / spec.path
            is_finished = records.is_finished(task)
            if spec.kind == "profile" or not is_finished or not records.read(task / "spec.json"):
                spec.save(folder)
            if (reason := self.unsupported.get(spec.config.id)) and not is_finished:
                records.reset(task)
                records.end(task, "unsupported", reason)
        records.write_text(folder / "study.yaml", self.study.to_yaml())
        site, tasks = self.site, [spec.path for spec in self.specs]
        prices = folders.plan(folder).get("prices", {})  # results may be from an earlier site
        prices[site.name] = site.model_dump(include={"price", "currency", "billing_units"})
        records.write(folder / "plan.json", {"site": site.name, "prices": prices, "tasks": tasks})


def make_plan(
    study: Study, folder: Path | None = None, only_verify: bool = False, for_advice: bool = False
) -> Plan:
    """With a folder, data is downloaded and prepared in it. Without, nothing is written."""
    choices = expansion.choices(study)
    plan = Plan(study, sites.load(study.site), only_profiles=for_advice)
    if folder:
        plan.site.check_account()
    if any(study.stage_data) and not plan.site.scratch:
        raise InputError(f"stage_data needs `scratch` in the site file; {plan.site.name} has none")
    workloads, found = _Workloads(plan, folder), {}
    for choice in choices:
        if choice["phase"] == "collectives":
            config = expansion.configure_collectives(choice, plan.site, study)
            data, model, workload = Data("noise", [], 0, 0, 0, "", "plain"), Model("none"), None
        else:
            config, data, model, workload = workloads.configure(choice)
        processes = IMPLEMENTATIONS[config.implementation].processes(config.workers)
        found[config.id] = Spec(
            "run", config, data, model, plan.site.name, processes, timeout=study.timeout,
            stall_timeout=study.stall_timeout, commit=commit(),
            scratch=plan.site.scratch if config.stage_data else None,
        )  # fmt: skip
        refusal = next(expansion.refusals(config, plan.site, data), None)
        if isinstance(workload, str):
            refusal = workload
        elif workload and not refusal:
            refusal = workload.refusal(config)
        if refusal:
            plan.unsupported[config.id] = refusal
    for label, data in plan.data.items():
        batches = [spec.config.global_batch for spec in found.values() if spec.data is data]
        if data.train < min(batches):
            raise InputError(f"{expansion.too_few(label, data, min(batches))}; lower batch_size")
    plan.specs = list((launches.checks if only_verify else launches.runs)(plan, [*found.values()]))
    profiles.add(plan)
    return plan


class _Workloads:
    """Prepares each dataset, and inspects each model on it, when it is first met."""

    def __init__(self, plan: Plan, folder: Path | None) -> None:
        study, self.plan = plan.study, plan
        self.dataset_names = _short_names(study.datasets)
        self.model_names = _short_names(study.models)
        self.codes = {entry: usercode.locate(entry) for entry in study.models if ":" in entry}
        for code in self.codes.values():
            usercode.load(code)
        data_dir = Path(study.data_dir or plan.site.data_dir or "data").resolve()
        self.prepare = cache(lambda entry, noise: prepare(entry, noise, data_dir, folder))

    def configure(self, choice: expansion.Choice) -> tuple[Config, Data, Model, Inspection | str]:
        plan, noise = self.plan, expansion.noise_kind(choice)
        dataset = self.dataset_names[choice["datasets"]]
        stored = self.prepare(choice["datasets"], noise)
        length = (choice["sequence_length"] or SEQUENCE_LENGTH) if stored.kind == "tokens" else None
        label = dataset_label(dataset, noise, length)
        data = plan.data.setdefault(label, stored.in_sequences(length) if length else stored)
        model = Model(self.model_names[choice["models"]], self.codes.get(choice["models"]))
        if (model.name, label) not in plan.workloads:
            try:
                plan.workloads[model.name, label] = inspect(model, data)
            except Unsupported as reason:
                plan.workloads[model.name, label] = str(reason)
        workload = plan.workloads[model.name, label]
        config = expansion.configure(choice, plan.site, dataset, data, model)
        return config, data, model if isinstance(workload, str) else workload.model, workload


def summarise(study: Study) -> tuple[str, list[Record]]:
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


def _short_names(entries: list[str]) -> dict[str, str]:
    """The last part of each path, or as many parts as tell it from the others."""
    longest = max(len(Path(entry).parts) for entry in entries)
    names: dict[str, str] = {}
    for length in range(1, longest + 1):
        tails = {entry: str(Path(*Path(entry).parts[-length:])) for entry in entries}
        counts = Counter(tails.values())
        for entry, tail in tails.items():
            # A user's folder called mnist must not pass for the published one.
            if counts[tail] == 1 and (tail == entry or tail not in DATASETS):
                names.setdefault(entry, tail)
    return names
