"""A fully resolved task: what planning writes to spec.json and the worker reads from it."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from ddlbench import records

#: Where each kind of task is kept. Only runs are timed; a trace, a memory run and a profiler run
#: are further launches of the same configuration.
FOLDERS = {
    "run": "runs",
    "trace": "traces",
    "memory": "memory",
    "profiler": "profiler",
    "verify": "checks",
    "profile": "profiles",
    "doctor": "doctor",
}


@dataclass(frozen=True)
class Code:
    """A user's factory function."""

    reference: str  # /path/file.py:factory or package.module:factory
    root: str | None  # the folder to import from, unless the module is installed
    files: dict[str, str]  # path: digest, of its file and the neighbours that it imports

    @property
    def fingerprint(self) -> str:
        return records.digest([self.reference.rpartition(":")[2], sorted(self.files.values())])


@dataclass(frozen=True)
class Data:
    kind: str  # arrays, files, noise, tokens or factory
    shape: list[int]
    classes: int
    train: int
    held_out: int
    fingerprint: str
    recipe: str  # a key of workloads.catalog.RECIPES
    augment: str = "none"  # none, crop or resized_crop
    mean: list[float] | None = None  # of pixels in [0, 1]; None for data that is used as it is
    std: list[float] | None = None
    dtype: str = "float32"  # of the model's input
    location: str | None = None  # of its prepared form, within the study folder
    source: str | None = None  # the folder or archive that it streams from, relative to that
    code: Code | None = None
    metric: str = "accuracy"
    higher_is_better: bool = True
    notes: list[str] = field(default_factory=list)

    def in_sequences(self, length: int) -> "Data":
        """Of a text: whole sequences that do not overlap, each token labelled with the next."""
        train, held_out = self.train // length, self.held_out // length
        return replace(self, shape=[length], train=train, held_out=held_out)

    def read_ahead(self, threads: int) -> int:
        """The batches that a worker's loader processes may have ready before they are asked for."""
        return 2 * threads if self.kind in ("files", "factory") else 0

    @property
    def is_pixels(self) -> bool:
        return self.mean is not None and len(self.shape) == 3

    @property
    def stored_shape(self) -> list[int]:
        """Pixels are kept with their channels last, as decoders give them and convolutions like."""
        return [*self.shape[1:], self.shape[0]] if self.is_pixels else self.shape


@dataclass(frozen=True)
class Model:
    name: str
    code: Code | None = None
    unused: list[str] = field(default_factory=list)  # parameters that the loss never reaches
    dynamic: bool = False  # which parameters it reaches may depend on the data
    flops: int | None = None  # of one sample's forward pass


@dataclass(frozen=True)
class Config:
    """Every setting that can change a result. None: the implementation or run has no use for it."""

    implementation: str
    dataset: str
    model: str
    data_fingerprint: str
    model_fingerprint: str | None
    workers: int
    workers_per_node: int
    device: str
    threads: int
    precision: str
    compile: bool
    scaling: str
    batch_size: int
    warmup_steps: int
    lr: float
    momentum: float
    weight_decay: float
    schedule: str
    lr_batch: int | None = None  # the batch that `lr` is for, if it scales with the global batch
    synthetic: str | None = None  # noise or jpeg
    steps: int | None = None
    epochs: int | None = None
    evals_per_epoch: int | None = None
    target: float | None = None
    stop_at_target: bool | None = None
    microbatches: int | None = None
    layout: str | None = None
    cuts: list[int] | None = None
    memory_limit: int | None = None
    checkpoint: str | None = None
    deferred_batch_norm: bool | None = None
    stage_data: bool | None = None
    tuned: bool = True
    tf32: bool | None = None
    backend: str | None = None
    phase: str = "training"
    optimizer: str = "sgd"
    clip: float | None = None
    accumulation: int | None = None
    sharding: str | None = None
    zero_stage: int | None = None
    sequence_length: int | None = None
    collectives: str | None = None  # their names, with spaces between
    max_message: int | None = None

    @cached_property
    def id(self) -> str:
        # Leaving out None keeps ids stable when a new optional setting appears.
        return records.digest({k: v for k, v in plain(self).items() if v is not None})

    @property
    def nodes(self) -> int:
        return -(-self.workers // self.workers_per_node)

    @property
    def global_batch(self) -> int:
        return self.batch_size * (self.workers if self.scaling == "weak" else 1)

    @property
    def data_label(self) -> str:
        return dataset_label(self.dataset, self.synthetic, self.sequence_length)

    @property
    def pieces(self) -> int:
        """The forward and backward passes that make one update."""
        return self.microbatches or self.accumulation or 1

    @property
    def rows(self) -> int:
        """Of one pass: a pipeline's whole micro-batch, or one worker's part of the batch."""
        return -(-self.global_batch // (self.pieces * (1 if self.layout else self.workers)))

    @property
    def recomputes(self) -> bool:
        return self.checkpoint not in (None, "never")

    @property
    def optimiser_copies(self) -> int:
        """Of the weights, that the optimiser's state amounts to."""
        return 2 if self.optimizer == "adamw" else int(self.momentum > 0)

    @property
    def peak_lr(self) -> float:
        return self.lr * (self.global_batch / self.lr_batch if self.lr_batch else 1)

    @property
    def replicas(self) -> list[int] | None:
        """The workers of each stage, or None if the partitioner is to choose."""
        if self.layout == "auto":
            return None
        if self.layout == "straight":
            return [1] * self.workers
        return [int(r) for r in self.layout.split("-")] if self.layout else [self.workers]


@dataclass(frozen=True)
class Spec:
    """One launch of the worker. Paths are within the study folder, so that it can be moved."""

    kind: str  # a key of FOLDERS
    config: Config
    data: Data
    model: Model
    site: str
    processes: int
    repeat: int = 0
    seed: int = 0
    timeout: float | None = None
    stall_timeout: float | None = None
    node: str | None = None  # the one that it must run on
    scratch: str | None = None  # where each node stages the data; it may hold $VARIABLES
    commit: str | None = None  # of the ddlbench that planned it
    save_weights: bool = False
    verdict: str | None = None  # verify the implementation too, unless this record exists
    partition: str | None = None  # the record that holds this configuration's cuts
    layers: str | None = None  # the record of its layers' times, at its own rows
    profile: str | None = None  # the task that writes those two
    requests: dict[str, Config] = field(default_factory=dict)  # a profile's partitions to write
    rows: list[int] = field(default_factory=list)  # and the batch sizes at which to time the layers
    probe: dict[str, Any] = field(default_factory=dict)  # what the doctor is to look for
    datasets: dict[str, Data] = field(default_factory=dict)  # by label; a profile times their input
    room: int | None = None  # of a profile: the workers that one of the site's nodes holds
    thorough: bool = False  # of a profile: it is for advice, and so times its steps for longer

    @cached_property
    def id(self) -> str:
        config = self.config
        if self.kind == "profile":
            model = [config.model, config.model_fingerprint, self.data.shape, self.data.classes]
            worker = [self.site, config.device, config.threads, config.precision]
            worker += [config.tuned, config.tf32, config.optimizer]
            return f"profile-{records.digest([model, worker])}"
        unique = records.digest([config.id, self.seed, self.repeat, *filter(None, [self.node])])
        return f"{config.implementation}-w{config.workers}-r{self.repeat}-{unique}"

    @property
    def path(self) -> str:
        return f"{FOLDERS[self.kind]}/{self.id}"

    @property
    def profile_path(self) -> str:
        """Of the profile of its model and kind of worker, whether or not there is one."""
        return replace(self, kind="profile").path

    def save(self, study: Path) -> None:
        ids = {"run_id": self.id, "config_id": self.config.id}
        records.write(study / self.path / "spec.json", ids | plain(self))

    @classmethod
    def load(cls, task: Path) -> "Spec":
        record = records.read(task / "spec.json")
        if record is None:
            raise FileNotFoundError(f"{task / 'spec.json'} is missing or damaged")
        values = {key: record[key] for key in cls.__dataclass_fields__ if key in record}
        values.update(
            config=Config(**record["config"]),
            data=with_code(Data, record["data"]),
            model=with_code(Model, record["model"]),
            requests={path: Config(**config) for path, config in record["requests"].items()},
            datasets={k: with_code(Data, v) for k, v in record.get("datasets", {}).items()},
        )
        return cls(**values)


def usual_backend(device: str) -> str:
    return "nccl" if device == "cuda" else "gloo"


def dataset_label(name: str, synthetic: str | None, length: int | None = None) -> str:
    """Noise is never shown under the bare name of the dataset whose shape it has."""
    notes = ", ".join(filter(None, [synthetic, f"length {length}" if length else None]))
    return f"{name} ({notes})" if notes else name


def with_code(cls: type, values: records.Record) -> Any:
    """A `Data` or `Model` from its plain form."""
    return cls(**{**values, "code": values["code"] and Code(**values["code"])})


def plain(value: Any) -> Any:
    """Like `dataclasses.asdict`, without its deep copies, which dominate planning a large study."""
    if hasattr(value, "__dataclass_fields__"):
        return {name: plain(getattr(value, name)) for name in value.__dataclass_fields__}
    return {k: plain(v) for k, v in value.items()} if isinstance(value, dict) else value
