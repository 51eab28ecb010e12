"""A study made concrete: its data, its models, and a spec for every launch."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from ddlbench import records
from ddlbench.errors import InputError, Unsupported, one_line
from ddlbench.implementations.descriptions import IMPLEMENTATIONS
from ddlbench.records import Record
from ddlbench.resources import commit
from ddlbench.spec import Config, Data, Model, Spec, dataset_label
from ddlbench.study import cluster, expansion, sites
from ddlbench.study import folder as folders
from ddlbench.study.parameters import MAX_RUNS, Study
from ddlbench.workloads import usercode
from ddlbench.workloads.catalog import DATASETS
from ddlbench.workloads.inspection import Inspection, inspect
from ddlbench.workloads.sources.prepare import prepare

#: Runs that differ in any of these are verified apart.
_CHECKED_KEYS = (
    *("workers", "nodes", "device", "backend", "tuned", "layout"),
    *("checkpoint", "deferred_batch_norm"),
)


@dataclass
class Plan:
    study: Study
    site: sites.Site
    data: dict[str, Data] = field(default_factory=dict)  # by the name that results show
    workloads: dict[tuple[str, str], Inspection | str] = field(default_factory=dict)  # or why not
    specs: list[Spec] = field(default_factory=list)
    unsupported: dict[str, str] = field(default_factory=dict)  # the reason, by config id
    notes: list[str] = field(default_factory=list)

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


def make_plan(study: Study, folder: Path | None = None, only_verify: bool = False) -> Plan:
    """With a folder, data is downloaded and prepared in it. Without, nothing is written."""
    choices = expansion.choices(study)
    plan = Plan(study, sites.load(study.site))
    if folder:
        plan.site.check_account()
    if any(study.stage_data) and not plan.site.scratch:
        raise InputError(f"stage_data needs `scratch` in the site file; {plan.site.name} has none")
    data_dir = Path(study.data_dir or plan.site.data_dir or "data").resolve()
    dataset_names, model_names = _short_names(study.datasets), _short_names(study.models)
    codes = {entry: usercode.locate(entry) for entry in study.models if ":" in entry}
    for code in codes.values():
        usercode.load(code)
    found: dict[str, Spec] = {}
    for choice in choices:
        entry, noise = choice["datasets"], expansion.noise_kind(choice)
        label = dataset_label(dataset_names[entry], noise)
        if label not in plan.data:
            plan.data[label] = prepare(entry, noise, data_dir, folder)
        data, model = (
            plan.data[label],
            Model(model_names[choice["models"]], codes.get(choice["models"])),
        )
        if (model.name, label) not in plan.workloads:
            try:
                plan.workloads[model.name, label] = inspect(model, data)
            except Unsupported as reason:
                plan.workloads[model.name, label] = str(reason)
        workload = plan.workloads[model.name, label]
        config = expansion.configure(choice, plan.site, dataset_names[entry], data, model)
        processes = IMPLEMENTATIONS[config.implementation].processes(config.workers)
        model = model if isinstance(workload, str) else workload.model
        found[config.id] = Spec(
            "run", config, data, model, plan.site.name, processes, timeout=study.timeout,
            stall_timeout=study.stall_timeout, commit=commit(),
            scratch=plan.site.scratch if config.stage_data else None,
        )  # fmt: skip
        if refusal := next(_refusals(config, plan.site, data, workload), None):
            plan.unsupported[config.id] = refusal
    for label, data in plan.data.items():
        batches = [spec.config.global_batch for spec in found.values() if spec.data is data]
        if data.train < min(batches):
            raise InputError(f"{expansion.too_few(label, data, min(batches))}; lower batch_size")
    plan.specs = list(
        _checks(plan, list(found.values())) if only_verify else _runs(plan, list(found.values()))
    )
    _add_profiles(plan)
    return plan


def summarise(study: Study) -> tuple[str, list[Record]]:
    """A title and the layers of the study's first model. A named dataset lends only its shape."""
    entry, reference = study.datasets[0], study.models[0]
    data = DATASETS.get(entry) or prepare(entry, None, Path("data"), None)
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


def _refusals(
    config: Config, site: sites.Site, data: Data, workload: Inspection | str
) -> Iterator[str]:
    if isinstance(workload, str):
        yield workload
    yield from expansion.refusals(config, site, data)
    if config.layout and not isinstance(workload, str):
        if isinstance(layers := workload.layers, str):
            yield layers
        elif (stages := len(config.replicas or [])) > len(layers):
            yield f"{stages} stages are more than the {len(layers)} layers of {config.model}"
        elif config.cuts and config.cuts[-1] >= len(layers):
            yield f"cut {config.cuts[-1]} is past the {len(layers)} layers of {config.model}"


def _largest(plan: Plan, specs: list[Spec]) -> list[Spec]:
    """The runs at the largest size that each implementation can do, in each of its layouts."""
    specs = [spec for spec in specs if spec.config.id not in plan.unsupported]
    most: dict[tuple[str, str | None], int] = defaultdict(int)
    for config in (spec.config for spec in specs):
        key = config.implementation, config.layout
        most[key] = max(most[key], config.workers)
    return [s for s in specs if s.config.workers == most[s.config.implementation, s.config.layout]]


def _runs(plan: Plan, specs: list[Spec]) -> Iterator[Spec]:
    study, code = plan.study, folders.worker_path()
    to_verify = {spec.config.id for spec in _largest(plan, specs)} if study.verify else set()
    nodes = _each_node(plan, specs)
    for spec in specs:
        config, verdict = spec.config, None
        if config.id in to_verify:  # whichever of these runs comes first does it
            unique = records.digest([code, spec.site, *(getattr(config, k) for k in _CHECKED_KEYS)])
            verdict = f"verdicts/{config.implementation}-{unique}.json"
        run = replace(spec, save_weights=study.save_weights, verdict=verdict)
        for node in nodes if config.nodes == 1 else [None]:
            for repeat in range(study.repeats):
                seed = study.seed * MAX_RUNS + repeat
                if node:  # the nodes' runs are pooled, so each is a repeat with a seed of its own
                    seed = int(records.digest([seed, node]), 16) % 2**32
                yield replace(run, repeat=repeat, seed=seed, node=node)
        more = {
            "trace": study.trace and config.layout and config.workers > 1,
            "memory": study.memory_run,
            "profiler": study.profile,
        }
        if config.id not in plan.unsupported:
            yield from (replace(spec, kind=kind) for kind, is_wanted in more.items() if is_wanted)


def _each_node(plan: Plan, specs: list[Spec]) -> list[str | None]:
    """The nodes that each single-node run is repeated on. None is whichever Slurm picks."""
    if not plan.study.each_node or plan.site.is_local:
        return [None]
    nodes = cluster.nodes(plan.site.partition_names[:1])[1]
    if not (usable := [node.name for node in nodes if node.is_up]):
        raise InputError("each_node: no node of the partition is in service")
    if left_out := [node.name for node in nodes if not node.is_up]:
        plan.notes.append(f"Not in service, and left out: {', '.join(left_out)}.")
    runs = plan.study.repeats * sum(len(usable) if s.config.nodes == 1 else 1 for s in specs)
    if runs > MAX_RUNS:
        raise InputError(f"on {len(usable)} nodes this is {runs:,} runs; the limit is {MAX_RUNS:,}")
    return [*usable]


def _checks(plan: Plan, specs: list[Spec]) -> Iterator[Spec]:
    """For `ddlbench verify`: each workload at its largest size, or the reason why at none."""
    groups = defaultdict(list)
    for spec in specs:
        groups[spec.config.implementation, spec.config.model, spec.data.fingerprint].append(spec)
    for group in groups.values():
        yield from (replace(spec, kind="verify") for spec in _largest(plan, group) or group[-1:])


def _add_profiles(plan: Plan) -> None:
    """One profile for each workload and kind of worker. Pipelines take their cuts from it, and the
    report the share of a step that is compute."""
    specs = {s.config.id: s for s in plan.specs if s.config.id not in plan.unsupported}
    wants_compute = plan.study.breakdown and any(s.config.workers > 1 for s in specs.values())
    profiles: dict[str, Spec] = {}
    served: dict[str, Record] = {}  # by config id
    for spec in specs.values():
        config = spec.config
        label = dataset_label(config.dataset, config.synthetic)
        workload = plan.workloads[config.model, label]
        needs_cuts = config.layout and not config.cuts and len(config.replicas or [1, 1]) > 1
        needs_cuts = needs_cuts and config.workers > 1
        is_timed = wants_compute and spec.kind != "verify" and not config.compile
        if (
            isinstance(workload, str)
            or not (needs_cuts or is_timed)
            or isinstance(workload.layers, str)
        ):
            continue
        blank = replace(spec, kind="profile", verdict=None, node=None, scratch=None)
        profile = profiles.setdefault(blank.id, replace(blank, requests={}, rows=[]))
        if config.rows not in profile.rows:
            profile.rows.append(config.rows)
        served[config.id] = {
            "profile": profile.path,
            "layers": f"{profile.path}/layers-{config.rows}.json",
        }
        if needs_cuts:
            partition = f"partitions/{records.digest([config.id, spec.site])}.json"
            profile.requests[partition], served[config.id]["partition"] = config, partition
    plan.specs = [
        replace(s, **served[s.config.id]) if s.config.id in served else s for s in plan.specs
    ]
    for profile in profiles.values():
        # Two ranks on a node and two nodes are enough to measure both links.
        kind = profile.config.device, profile.config.threads
        alike = [c for c in (specs[key].config for key in served) if (c.device, c.threads) == kind]
        per_node = min(2, max(config.workers_per_node for config in alike))
        workers = per_node * min(2, max(config.nodes for config in alike))
        config = replace(
            profile.config, implementation="pytorch", backend=None, workers=workers,
            workers_per_node=per_node,
        )  # fmt: skip
        plan.specs.append(replace(profile, config=config, processes=workers))
