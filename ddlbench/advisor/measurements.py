"""What a profile task measured, and the files that hold it: layers-N.json and costs.json."""

import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from ddlbench.core import records
from ddlbench.core.config import dataset_label
from ddlbench.core.outcomes import Environment
from ddlbench.core.sizes import WeightSizes

#: A link joins two workers either within one node or between two nodes.
LinkKind = Literal["within", "between"]
#: In an exchange, each of two workers sends a message to the other.
Operation = Literal["exchange", "all_reduce", "all_gather", "reduce_scatter"]
LINK_KINDS: tuple[LinkKind, ...] = ("within", "between")
#: A dataset is read by each rank itself, or by loaders. Those read image files, a factory's
#: samples, or whole batches for a factory's `collate`.
Reader = Literal["rank", "files", "samples", "whole batches"]


@dataclass(frozen=True)
class LayerCost:
    """One layer on one micro-batch."""

    forward_seconds: float
    backward_seconds: float
    #: The optimiser's step for this layer's weights, which is taken once per batch.
    update_seconds: float
    parameter_bytes: int
    #: What the forward pass keeps for the backward pass.
    activation_bytes: int
    #: What would cross a cut that was made after this layer.
    output_bytes: int

    @classmethod
    def fastest(cls, trials: Sequence[Self]) -> Self:
        """The least of each figure over several trials of one layer."""
        return cls(**{name: min(getattr(trial, name) for trial in trials) for name in LAYER_FIELDS})


LAYER_FIELDS = tuple(member.name for member in fields(LayerCost))


class StepParts(NamedTuple):
    """The seconds of the three parts of a whole training step."""

    forward: float
    backward: float
    update: float


@dataclass(frozen=True, kw_only=True)
class WholeSteps:
    """Steps of the whole model, by batch size. Each is empty if it could not be timed."""

    #: One worker steps while the others wait.
    alone: dict[int, StepParts]
    #: All workers step at once without communicating, and the slowest one counts.
    together: dict[int, StepParts]
    #: One worker steps without ddlbench's tuning. It is timed at one batch size only.
    untuned: dict[int, StepParts]


@dataclass(frozen=True, kw_only=True)
class OperationCost:
    """What one operation costs, per message and per byte."""

    seconds: float
    seconds_per_byte: float
    #: These two are the part of that time for which a CPU worker's own cores are busy.
    cpu_seconds: float
    cpu_seconds_per_byte: float

    def time_of(self, size: Any, messages: Any = 1) -> Any:
        """The seconds for so many bytes in all. Either figure may be an array."""
        return messages * self.seconds + size * self.seconds_per_byte

    def cpu_time_of(self, size: Any, messages: Any = 1) -> Any:
        return messages * self.cpu_seconds + size * self.cpu_seconds_per_byte


@dataclass(frozen=True, kw_only=True)
class Timing:
    """An operation among a group of workers that is spread evenly over its nodes.

    In an exchange, all of them send at once: to another node, if there are several.
    """

    operation: Operation
    workers: int
    nodes: int
    cost: OperationCost

    @property
    def kind(self) -> LinkKind:
        return "between" if self.nodes > 1 else "within"


#: The cost of each operation between two workers, on each kind of link that was measured.
LinkCosts = dict[LinkKind, dict[Operation, OperationCost]]


@dataclass(frozen=True, kw_only=True)
class InputPath:
    """How one dataset reaches the model."""

    reader: Reader = "rank"
    #: What tuning keeps of the training set on a GPU.
    resident_bytes: int = 0


@dataclass(frozen=True, kw_only=True)
class Measurements:
    """The contents of costs.json."""

    #: The batch sizes that the study asked for. Some may have been too large to time.
    asked_batch_sizes: list[int]
    #: The batch sizes that have a layers-N.json, in rising order.
    batch_sizes: list[int]
    steps: WholeSteps
    weights: WeightSizes
    links: LinkCosts
    #: The timings of more than two workers. Profiles from version 0.1.0 have none.
    groups: list[Timing] = field(default_factory=list)
    #: The time to read one sample, by the dataset's label.
    input_seconds: dict[str, float]
    #: How each dataset is read, by its label. Profiles from version 0.1.0 lack this.
    input_paths: dict[str, InputPath] = field(default_factory=dict)
    copy_seconds_per_byte: float
    #: The time from the start of a task until its first work on the model.
    start_seconds: float
    #: The memory that Python and its libraries take in a CPU worker.
    base_bytes: int
    #: The memory of one worker, or of the whole node if `shares_memory` is true.
    memory_bytes: int
    shares_memory: bool
    #: How many workers one of the site's nodes can hold.
    node_capacity: int
    #: Whether the ranks had too few cores. What they did at the same time is then misleading.
    oversubscribed: bool

    @property
    def timings(self) -> list[Timing]:
        pairs = [
            Timing(operation=operation, workers=2, nodes=1 if kind == "within" else 2, cost=cost)
            for kind, costs in self.links.items()
            for operation, cost in costs.items()
        ]
        return pairs + self.groups


@dataclass(frozen=True, kw_only=True)
class Origin:
    """The contents of origin.json: what a profile was measured on."""

    environment: Environment
    #: See `ProfileTask.site_digest`.
    site_digest: str | None
    #: The records of the cuts that were chosen by it.
    partitions: list[str]


def write_origin(task_folder: Path, origin: Origin) -> None:
    records.write(task_folder / "origin.json", asdict(origin))


def read_origin(task_folder: Path) -> Origin | None:
    """It is None if the profile has not been made, or was made by version 0.1.0."""
    record = records.read(task_folder / "origin.json")
    return Origin(**{it.name: record[it.name] for it in fields(Origin)}) if record else None


#: The fields that costs.json stores under another name.
_STORED_AS = {"asked_batch_sizes": "asked_rows", "batch_sizes": "rows", "node_capacity": "room"}


def write_measurements(task_folder: Path, measured: Measurements) -> None:
    record = {_STORED_AS.get(name, name): value for name, value in asdict(measured).items()}
    # The file is flat: it has the fields of these two groups at its top level.
    record.update(record.pop("steps"))
    record.update(record.pop("weights"))
    for name in ("tied_bytes", "outside_blocks", "matrix_shapes", "groups"):
        if not record[name]:
            del record[name]
    records.write(task_folder / "costs.json", record)


def read_measurements(task_folder: Path) -> Measurements | None:
    """The measurements, or None if costs.json is missing or damaged."""
    record = records.read(task_folder / "costs.json")
    if record is None:
        return None

    def steps_by_size(name: str) -> dict[int, StepParts]:
        return {int(size): StepParts(*seconds) for size, seconds in record[name].items()}

    try:
        values = {
            member.name: record[_STORED_AS.get(member.name, member.name)]
            for member in fields(Measurements)
            if member.name not in ("steps", "weights", "links", "groups", "input_paths")
        }
        steps = WholeSteps(
            **{member.name: steps_by_size(member.name) for member in fields(WholeSteps)}
        )
        weights = WeightSizes(
            **{it.name: record[it.name] for it in fields(WeightSizes) if it.name in record}
        )
        links = {
            kind: {operation: OperationCost(**cost) for operation, cost in costs.items()}
            for kind, costs in record["links"].items()
        }
        values["groups"] = [
            Timing(**timing | {"cost": OperationCost(**timing["cost"])})
            for timing in record.get("groups", [])
        ]
        values["input_seconds"] = {
            _current_label(label): seconds for label, seconds in record["input_seconds"].items()
        }
        values["input_paths"] = {
            label: InputPath(**path) for label, path in record.get("input_paths", {}).items()
        }
    except (AttributeError, KeyError, TypeError, ValueError):
        return None
    return Measurements(**values, steps=steps, weights=weights, links=links)


def _current_label(label: str) -> str:
    """ddlbench 0.1.0 labelled synthetic data as in "cifar10 (noise)" and "cifar10 (jpeg)"."""
    match = re.fullmatch(r"(.*) \((noise|jpeg)(?:, length (\d+))?\)", label)
    if match is None:
        return label
    name, synthetic, length = match.groups()
    return dataset_label(name, synthetic, int(length) if length else None)


def layers_file(task_folder: Path, batch_size: int) -> Path:
    return task_folder / f"layers-{batch_size}.json"


def write_layers(
    task_folder: Path, batch_size: int, names: Sequence[str], costs: Sequence[LayerCost]
) -> None:
    layers = [{"name": name, **asdict(cost)} for name, cost in zip(names, costs, strict=True)]
    records.write(layers_file(task_folder, batch_size), {"rows": batch_size, "layers": layers})


def read_layers(file: Path) -> list[LayerCost] | None:
    """The cost of each layer, or None if this layers-N.json is missing or damaged."""
    record = records.read(file)
    if record is None:
        return None
    try:
        return [
            LayerCost(**{name: layer[name] for name in LAYER_FIELDS}) for layer in record["layers"]
        ]
    except (KeyError, TypeError):
        return None
