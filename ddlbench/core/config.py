"""A configuration: one combination of a study's keys, with every default resolved."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, Self, TypeVar, cast

from ddlbench.core import records
from ddlbench.core.options import LORA, OPTIONS, PRETRAINED, TENSOR_PARALLEL, WEIGHTS, Option, Role

T = TypeVar("T")
#: The value of a setting, as JSON stores it.
Value = str | int | float | bool | list[int] | None
#: The study keys for these settings have plural names.
_SUBJECTS = ("implementation", "dataset", "model")


@dataclass(frozen=True, kw_only=True)
class Config:
    """Every setting that can change a result. core/options.py explains them.

    None means that the run does not use a setting. The defaults are those of a run that has no
    model, such as a test of collectives. Stored ids depend on them, so they must not change.
    """

    implementation: str
    dataset: str = "none"
    model: str = "none"
    data_fingerprint: str = ""
    model_fingerprint: str | None = None
    workers: int
    workers_per_node: int
    device: str = "cpu"
    threads: int = 1
    precision: str = "fp32"
    compile: bool = False
    scaling: str = "strong"
    batch_size: int = 0
    warmup_steps: int = 0
    lr: float = 0
    momentum: float = 0
    weight_decay: float = 0
    schedule: str = "constant"
    #: The batch size that `lr` is meant for, if the rate scales with the global batch.
    lr_batch: int | None = None
    #: "noise" for random tensors, or "jpeg" for random image files.
    synthetic: str | None = None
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
    #: The names of the operations, separated by spaces.
    collectives: str | None = None
    max_message: int | None = None
    #: The values of options that have no field above, such as a plug-in's own. See `value_of`.
    extra: Mapping[str, Value] = field(default_factory=dict)

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Self:
        known = {name: value for name, value in settings.items() if name in FIELDS}
        extra = {
            name: value
            for name, value in settings.items()
            if name not in FIELDS and value is not None
        }
        return cls(**known, extra=extra)

    def settings(self) -> dict[str, Value]:
        """Every setting by name, as it is stored and as the results show it."""
        return {name: getattr(self, name) for name in FIELDS} | dict(self.extra)

    def value_of(self, option: Option[T]) -> T | None:
        """The value of any option, or None if this run does not use it."""
        return cast(
            T | None,
            getattr(self, option.name) if option.name in FIELDS else self.extra.get(option.name),
        )

    def with_value(self, option: Option[T], value: T | None) -> Self:
        """The same, with this value of any option. None means that the run does not use it."""
        return self.from_settings(self.settings() | {option.name: value})

    def verified_settings(self) -> dict[str, Value]:
        """The settings in use that could change whether an implementation's updates are correct."""
        return {
            name: value
            for name, value in self.settings().items()
            if value is not None and _is_verified_separately(name)
        }

    @cached_property
    def id(self) -> str:
        # Unused settings are left out, so that ids stay the same when a new key is added.
        used = {name: value for name, value in self.settings().items() if value is not None}
        return records.digest(used)

    @property
    def nodes(self) -> int:
        return math.ceil(self.workers / self.workers_per_node)

    @property
    def global_batch(self) -> int:
        return self.batch_size * self.workers if self.scaling == "weak" else self.batch_size

    @property
    def data_label(self) -> str:
        return dataset_label(self.dataset, self.synthetic, self.sequence_length)

    @property
    def model_label(self) -> str:
        """Its model's name, with the settings that make another model of it."""
        notes = []
        if self.value_of(PRETRAINED) is False:
            notes.append("not pretrained")
        if rank := self.value_of(LORA):
            notes.append(f"LoRA rank {rank}")
        if weights := self.value_of(WEIGHTS):
            notes.append(f"weights {weights}")
        return f"{self.model} ({', '.join(notes)})" if notes else self.model

    @property
    def passes(self) -> int:
        """The forward and backward passes that make one update."""
        return self.microbatches or self.accumulation or 1

    @property
    def samples_per_pass(self) -> int:
        """The size of a pipeline's whole micro-batch, or else of one worker's part of a pass."""
        replicas = max(self.workers // (self.value_of(TENSOR_PARALLEL) or 1), 1)
        parts = self.passes if self.layout else self.passes * replicas
        return math.ceil(self.global_batch / parts)

    @property
    def recomputes(self) -> bool:
        return self.checkpoint not in (None, "never")

    @property
    def optimiser_copies(self) -> int:
        """The size of the optimiser's state, in copies of the weights."""
        if self.optimizer == "adamw":
            return 2
        return 1 if self.momentum > 0 else 0

    @property
    def peak_lr(self) -> float:
        return self.lr * (self.global_batch / self.lr_batch) if self.lr_batch else self.lr

    @property
    def replicas(self) -> list[int] | None:
        """The replicas of each stage that `layout` asks for, or None if the partitioner chooses."""
        if self.layout == "auto":
            return None
        if self.layout == "straight":
            return [1] * self.workers
        if self.layout:
            return [int(count) for count in self.layout.split("-")]
        return [self.workers]

    # Plug-ins may use these two under their released names.
    pieces = passes
    rows = samples_per_pass


#: The settings that every configuration has, in the order of the result columns.
FIELDS = tuple(member.name for member in fields(Config) if member.name != "extra")


def role_of(setting: str) -> Role:
    """What it means when two configurations differ in this setting.

    A setting that ddlbench does not know is a plug-in's own option, and those are variants.
    """
    if setting in _SUBJECTS:
        return Role.SUBJECT
    if setting in OPTIONS and OPTIONS[setting].multiplies:
        return OPTIONS[setting].role
    return Role.WORKLOAD if setting in FIELDS else Role.VARIANT


def _is_verified_separately(setting: str) -> bool:
    changes_updates = setting in OPTIONS and OPTIONS[setting].changes_updates
    return changes_updates or role_of(setting) is Role.VARIANT


def usual_backend(device: str) -> str:
    return "nccl" if device == "cuda" else "gloo"


def dataset_label(name: str, synthetic: str | None, length: int | None = None) -> str:
    """Synthetic data is never shown under the bare name of the dataset whose shape it has."""
    notes = []
    if synthetic:
        notes.append("synthetic JPEG" if synthetic == "jpeg" else "synthetic")
    if length:
        notes.append(f"length {length}")
    return f"{name} ({', '.join(notes)})" if notes else name
