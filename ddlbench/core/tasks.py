"""Tasks. A task is one step of a job: planning writes it to spec.json, and the worker runs it.

Each kind of task is a class, which says where the task is stored, what it needs and what its ranks
run. Paths are relative to the study folder, so that the folder can be moved.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, ClassVar, TypeVar

from ddlbench.core import lossy, records, replacement, specs
from ddlbench.core.config import Config, dataset_label
from ddlbench.core.data import Code, Data, Model
from ddlbench.core.options import BY_BLOCKS, PIPELINE_PARALLEL, SCRIPT, TENSOR_PARALLEL

SomeTask = TypeVar("SomeTask", bound="Task")


@dataclass(frozen=True, kw_only=True)
class Resources:
    """What a task needs from the scheduler. A process is what Slurm calls a task."""

    nodes: int
    processes: int
    processes_per_node: int
    cores_per_process: int
    gpus_per_node: int


@dataclass(frozen=True, kw_only=True)
class Prerequisite:
    """A record that another task writes for this one."""

    task: str
    record: str
    #: Whether this task has to wait for it. Otherwise only the analysis of this task uses it.
    is_required: bool


@dataclass(frozen=True, kw_only=True)
class Task:
    #: The name of this kind of task in spec.json.
    kind: ClassVar[str]
    #: The subfolder of the study that holds tasks of this kind.
    subfolder: ClassVar[str]
    #: The worker's function that each rank runs, as module:function. It is named rather than
    #: imported, because it needs torch.
    runner: ClassVar[str]
    #: Whether it only writes records for other tasks. It then runs first, and only when needed.
    is_preparation: ClassVar[bool] = False

    config: Config
    site: str
    processes: int
    repeat: int = 0
    seed: int = 0
    timeout: float | None = None
    stall_timeout: float | None = None
    #: The node that it must run on.
    node: str | None = None
    #: The folder on each node's own disk that it uses. The path may contain $VARIABLES.
    scratch: str | None = None
    #: The commit of the ddlbench that planned it.
    commit: str | None = None

    @cached_property
    def id(self) -> str:
        config = self.config
        identity = [config.id, self.seed, self.repeat]
        if self.node:
            identity.append(self.node)
        unique = records.digest(identity)
        return f"{config.implementation}-w{config.workers}-r{self.repeat}-{unique}"

    @property
    def path(self) -> str:
        return f"{self.subfolder}/{self.id}"

    @property
    def title(self) -> str:
        """What progress messages call it."""
        raise NotImplementedError

    @property
    def resources(self) -> Resources:
        config = self.config
        workers_per_process = config.workers // self.processes
        return Resources(
            nodes=config.nodes,
            processes=self.processes,
            processes_per_node=config.workers_per_node // workers_per_process,
            cores_per_process=config.threads * workers_per_process,
            gpus_per_node=config.workers_per_node if config.device == "cuda" else 0,
        )

    @property
    def prerequisites(self) -> list[Prerequisite]:
        return []

    @property
    def outside_paths(self) -> list[str]:
        """What it reads outside the study folder. A container has to mount these."""
        return []

    def is_done(self, study_folder: Path) -> bool:
        task_folder = study_folder / self.path
        is_finished = records.is_finished(task_folder)
        return is_finished and not replacement.unrepeated_disturbance(task_folder)

    def save(self, study_folder: Path) -> None:
        record = {"run_id": self.id, "config_id": self.config.id, "kind": self.kind}
        specs.write(study_folder / self.path, record, self)

    def load_runner(self) -> Callable[..., Any]:
        return resolve_name(self.runner)

    def _titled(self, subject: str, purpose: str) -> str:
        parts = [f"{self.config.implementation} x{self.config.workers}", subject, purpose]
        if self.config.backend == "mpi":
            parts[0] += " over mpi"
        for option in (TENSOR_PARALLEL, PIPELINE_PARALLEL):
            if (size := self.config.value_of(option) or 1) > 1:
                parts[0] += f" {option.name}={size}"
        if mark := lossy.mark(self.config):
            parts[0] += f" ({mark})"
        if self.node:
            parts.append(self.node)
        return ", ".join(parts)


@dataclass(frozen=True, kw_only=True)
class CollectivesTask(Task):
    """One repeat of timing the collective operations. It has no model and no data."""

    kind = "run"
    subfolder = "runs"
    runner = "ddlbench.worker.collectives:run"

    @property
    def title(self) -> str:
        return self._titled("collectives", f"repeat {self.repeat}")


@dataclass(frozen=True, kw_only=True)
class ScriptTask(Task):
    """One timed repeat of a user's training script, which brings its own model and data."""

    kind = "run"
    subfolder = "runs"
    runner = "ddlbench.worker.script:run"

    #: The script and the files that it depends on. The arguments are in the configuration.
    script: Code

    @property
    def file(self) -> Path:
        return Path(self.script.reference.rpartition(":")[0])

    @property
    def packages(self) -> list[str]:
        return self.script.packages

    @property
    def title(self) -> str:
        return self._titled(self.config.model, f"repeat {self.repeat}")

    @property
    def outside_paths(self) -> list[str]:
        folder = self.file.parent
        elsewhere = [path for path in self.script.files if not Path(path).is_relative_to(folder)]
        return [str(folder), *elsewhere]


@dataclass(frozen=True, kw_only=True)
class DoctorTask(Task):
    """A check of one of a site's Python environments, on the compute nodes."""

    kind = "doctor"
    subfolder = "doctor"
    runner = "ddlbench.worker.checkup:run"

    #: The implementations that use this environment.
    implementations: list[str]
    data_dir: str

    @property
    def title(self) -> str:
        return "check of the site"

    @property
    def outside_paths(self) -> list[str]:
        return [self.data_dir] if Path(self.data_dir).exists() else []


@dataclass(frozen=True, kw_only=True)
class ModelTask(Task):
    """A task that runs a model on data."""

    data: Data
    model: Model

    @property
    def subject(self) -> str:
        config = self.config
        return f"{config.model_label} on {dataset_label(config.dataset, config.synthetic)}"

    @property
    def packages(self) -> list[str]:
        """The installed packages that its model and its data need."""
        if self.data.is_translation and self.config.evals_per_epoch:
            return [*self.model.packages, "sacrebleu", "sentencepiece"]
        return [*self.model.packages, *(self.data.code.packages if self.data.code else [])]

    @property
    def profile_id(self) -> str:
        """One profile serves all tasks that have the same model and the same kind of worker."""
        config = self.config
        model = [config.model, config.model_fingerprint, self.data.shape, self.data.classes]
        if self.data.is_ragged:
            model.append(config.data_fingerprint)  # The shape is only that of one sample.
        if self.data.has_target_texts:
            model.append(self.data.label_shape)
        if self.model.is_cut_by_blocks:
            model.append(BY_BLOCKS)  # Its layers are numbered differently.
        worker = [
            self.site,
            config.device,
            config.threads,
            config.precision,
            config.tuned,
            config.tf32,
            config.optimizer,
        ]
        return f"profile-{records.digest([model, worker])}"

    @property
    def profile_path(self) -> str:
        """Where that profile is stored, if it has been made."""
        return f"{ProfileTask.subfolder}/{self.profile_id}"

    @property
    def outside_paths(self) -> list[str]:
        code_folders = [code.root for code in (self.model.code, self.data.code) if code]
        paths = [self.data.source, *code_folders]
        if self.model.weights:
            paths.append(str(Path(self.model.weights.file).parent))
        if (library := self.model.library) and library.folder:
            # In the hub's cache, a revision's files are links into the folder two levels up.
            folder = Path(library.folder)
            paths.append(str(folder.parents[1] if folder.parent.name == "snapshots" else folder))
        return [path for path in paths if path and Path(path).is_absolute()]


@dataclass(frozen=True, kw_only=True)
class ProfileTask(ModelTask):
    """Times a model's layers and the links, and chooses the cuts of the pipelines."""

    kind = "profile"
    subfolder = "profiles"
    runner = "ddlbench.worker.profiling:run"
    is_preparation = True

    #: The configurations to choose cuts for, by the path of the record to write.
    requests: dict[str, Config] = field(default_factory=dict)
    #: The batch sizes at which to time the layers.
    batch_sizes: list[int] = field(default_factory=list)
    #: The datasets whose loading it times, by label.
    datasets: dict[str, Data] = field(default_factory=dict)
    #: How many workers one of the site's nodes can hold.
    node_capacity: int = 1
    #: Whether it times its steps for longer, as advice needs.
    thorough: bool = False
    #: A digest of the site's keys that choose its hardware and software.
    site_digest: str | None = None

    @cached_property
    def id(self) -> str:
        return self.profile_id

    @property
    def title(self) -> str:
        return f"profile of {self.subject}"


@dataclass(frozen=True, kw_only=True)
class TrainerTask(ModelTask):
    """A task in which an implementation's trainer runs the model."""

    #: The profile task that writes the two records below.
    profile: str | None = None
    #: The record of this configuration's cuts, if the partitioner chooses them.
    partition: str | None = None
    #: The record of its layers' times, at its own batch size.
    layers: str | None = None

    @property
    def prerequisites(self) -> list[Prerequisite]:
        needed = []
        if self.profile and self.partition:
            needed.append(Prerequisite(task=self.profile, record=self.partition, is_required=True))
        if self.profile and self.layers:
            needed.append(Prerequisite(task=self.profile, record=self.layers, is_required=False))
        return needed


@dataclass(frozen=True, kw_only=True)
class RunTask(TrainerTask):
    """One timed repeat of training or inference."""

    kind = "run"
    subfolder = "runs"
    runner = "ddlbench.worker.runs:timed"

    save_weights: bool = False
    #: The seconds of training between resumable checkpoints. None means that it saves none.
    save_every: float | None = None
    #: If this is set, the run is verified afterwards, unless one like it has been. The path is
    #: where version 0.1.0 would write its verdict. core/verdicts.py says where verdicts are now.
    verdict: str | None = None

    @property
    def title(self) -> str:
        return self._titled(self.subject, f"repeat {self.repeat}")

    def is_done(self, study_folder: Path) -> bool:
        lacks_weights = self.save_weights and not (study_folder / self.path / "weights.pt").exists()
        return super().is_done(study_folder) and not lacks_weights


@dataclass(frozen=True, kw_only=True)
class TrialTask(TrainerTask):
    """A few timed steps, by which a search chooses what to run. They are no part of the results."""

    kind = "trial"
    subfolder = "trials"
    runner = "ddlbench.worker.runs:briefly"

    timed_steps: int = 10

    @property
    def title(self) -> str:
        return self._titled(self.subject, "trial")


@dataclass(frozen=True, kw_only=True)
class TraceTask(TrainerTask):
    """A few steps of a pipeline, in which every pass is recorded for the timeline."""

    kind = "trace"
    subfolder = "traces"
    runner = "ddlbench.worker.runs:traced"

    @property
    def title(self) -> str:
        return self._titled(self.subject, "trace")


@dataclass(frozen=True, kw_only=True)
class MemoryTask(TrainerTask):
    """An untimed run that returns freed memory to the system, so that its peak can be compared."""

    kind = "memory"
    subfolder = "memory"
    runner = "ddlbench.worker.runs:for_memory"

    @property
    def title(self) -> str:
        return self._titled(self.subject, "memory run")


@dataclass(frozen=True, kw_only=True)
class TorchProfilerTask(TrainerTask):
    """A few steps under torch.profiler."""

    kind = "profiler"
    subfolder = "profiler"
    runner = "ddlbench.worker.runs:under_profiler"

    @property
    def title(self) -> str:
        return self._titled(self.subject, "torch.profiler run")


@dataclass(frozen=True, kw_only=True)
class VerifyTask(TrainerTask):
    """A comparison with serial training, on the study's own model and data."""

    kind = "verify"
    subfolder = "checks"
    runner = "ddlbench.worker.runs:verifying"

    @property
    def title(self) -> str:
        return self._titled(self.subject, "verification")


_CLASSES: dict[str, type[Task]] = {
    task_class.kind: task_class
    for task_class in (
        RunTask,
        TrialTask,
        TraceTask,
        MemoryTask,
        TorchProfilerTask,
        VerifyTask,
        ProfileTask,
        DoctorTask,
    )
}


def load_task(task_folder: Path) -> Task:
    """The task that is stored in this folder."""
    record = specs.read(task_folder)
    task_class = _CLASSES[record["kind"]]
    if task_class is RunTask and record["config"].get("phase") == "collectives":
        task_class = CollectivesTask
    elif task_class is RunTask and SCRIPT.name in record:
        task_class = ScriptTask
    return task_class(**specs.values_for(task_class, record))


def recast(task: Task, task_class: type[SomeTask], **changes: Any) -> SomeTask:
    """A task of another kind, which keeps every field that the two kinds share."""
    shared = {member.name for member in fields(task)} & {m.name for m in fields(task_class)}
    return task_class(**{name: getattr(task, name) for name in shared} | changes)
