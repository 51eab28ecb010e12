"""The torch Datasets that a user's factory returns. Nothing is stored: jobs call it themselves."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from statistics import median
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, Subset

from ddlbench.core.data import Code, Data
from ddlbench.core.errors import InputError
from ddlbench.core.records import digest
from ddlbench.workloads import faults, nested, usercode, userdata
from ddlbench.workloads.userdata import OwnData

#: The fingerprint covers at most this many samples of each split.
_SAMPLES_EXAMINED = 16
#: Labels are counted in batches of this size.
_SCANNED_AT_ONCE = 16
#: The search for rare labels reads at most this many samples, and this many bytes of inputs.
_MOST_SAMPLES_SEARCHED = 2**15
_MOST_BYTES_SEARCHED = 2**26
_RARE_SAMPLES = 4
_SETTINGS_SUFFIXES = (".py", ".json", ".yaml", ".yml", ".toml", ".ini", ".cfg")


def describe(reference: str) -> Data:
    code = usercode.locate(reference)
    name = usercode.short_name(code)
    with usercode.observing(code):
        own = userdata.own_data(code)
    try:
        with faults.reporting("reading a sample", InputError), userdata.keeping_random_state():
            _check_datasets(own)
            content = hashlib.sha256()
            for dataset in (own.held_out, own.train):
                for inputs, labels in _spread_samples(own, dataset):
                    content.update(_bytes_of(inputs, labels))
            # The last of those samples stands for them all, in its shape and its types.
            first_input, label = _first_tensor(inputs, "inputs"), _first_tensor(labels, "labels")
            has_classes = not label.is_floating_point()
            seen = _scan_labels(own, has_classes)
            rare_samples = _rare_samples(own, sample_bytes=first_input.nbytes)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None

    if not has_classes and not own.loss and isinstance(inputs, Tensor):
        raise InputError(f"{name} has labels that are not classes; return a loss and a metric")
    counts = [len(own.train), len(own.held_out)]
    input_type = str(first_input.dtype).removeprefix("torch.")
    has_metric = own.metric is not None or has_classes
    return Data(
        kind="factory",
        shape=_sample_shape(first_input),
        classes=seen.classes(own) if has_classes else label.numel(),
        train=counts[0],
        held_out=counts[1],
        fingerprint=digest([code.fingerprint, counts, content.hexdigest()]),
        recipe="plain",
        dtype="float32" if first_input.is_floating_point() else input_type,
        code=_without_data_files(usercode.as_observed(code)),
        metric=_metric_name(own.metric) if has_metric else "loss",
        higher_is_better=has_metric and getattr(own.metric, "higher_is_better", True) is not False,
        label_shape=_sample_shape(label),
        is_ragged=own.collate is not None,
        has_padding=any(value < 0 for value in seen.values),
        rare_samples=rare_samples,
    )


def _without_data_files(code: Code) -> Code:
    """Which data files a factory opens depends on what it has downloaded or cached before."""
    inputs = {
        name: input_digest
        for name, input_digest in code.inputs.items()
        if name.startswith("$") or (name.endswith(_SETTINGS_SUFFIXES) and "/.cache/" not in name)
    }
    return replace(code, inputs=inputs)


def _check_datasets(own: OwnData) -> None:
    for role, function in (("loss", own.loss), ("metric", own.metric)):
        if isinstance(function, type):
            raise InputError(f"its {role} is a class; write {function.__name__}() for an instance")
    for dataset in (own.train, own.held_out):
        if isinstance(dataset, DataLoader):
            raise InputError("it returned a DataLoader; return its `.dataset` instead")
        if isinstance(dataset, IterableDataset | Iterator):
            raise InputError(
                "an IterableDataset cannot give every run the same batches; return "
                "list(dataset), or a Dataset with __len__ and __getitem__"
            )
        if not hasattr(dataset, "__len__") or not hasattr(dataset, "__getitem__"):
            kind = type(dataset).__name__
            raise InputError(f"it must give Datasets with __len__ and __getitem__, not a {kind}")
        if len(dataset) == 0:
            raise InputError("it returned an empty dataset")


def _spread_samples(own: OwnData, dataset: Any) -> Iterator[tuple[Any, Any]]:
    """Each as a batch of one. They are also collated together, which shows if their shapes vary."""
    stride = math.ceil(len(dataset) / _SAMPLES_EXAMINED)
    indices = range(0, len(dataset), stride)
    own.batch([userdata.sample(dataset, index, seed=0) for index in indices])
    for index in indices:
        yield own.batch([userdata.sample(dataset, index, seed=0)])


def _bytes_of(inputs: Any, labels: Any) -> bytes:
    tensors = [tensor.double() for tensor in nested.tensors(inputs)] + nested.tensors(labels)
    return b"".join(tensor.detach().to_dense().numpy().tobytes() for tensor in tensors)


def _first_tensor(value: Any, name: str) -> Tensor:
    if isinstance(value, dict) and name == "inputs":
        value = {key: item for key, item in value.items() if key not in userdata.LABEL_KEYS}
    if tensors := nested.tensors(value):
        return tensors[0]
    raise InputError(f"its {name} hold no tensor")


def _sample_shape(batch_of_one: Tensor) -> list[int]:
    shape = list(batch_of_one.shape)
    if 1 in shape[:2]:
        shape.remove(1)  # A user's `collate` may put the time first, and the samples second.
    return shape


@dataclass
class _Labels:
    values: set[int] = field(default_factory=set)

    def classes(self, own: OwnData) -> int:
        """A label that the loss ignores, such as 255 in a mask, is no class."""
        ignored = getattr(own.loss, "ignore_index", None)
        counted = max((value for value in self.values if value != ignored), default=0) + 1
        return counted + 1 if ignored == counted and ignored in self.values else counted


def _scan_labels(own: OwnData, has_classes: bool) -> _Labels:
    """Use a dataset's own list of classes if it has one, and otherwise read every label."""
    seen = _Labels()
    for dataset in (own.train, own.held_out) if has_classes else ():
        while isinstance(dataset, Subset):
            dataset = dataset.dataset
        if hasattr(dataset, "classes") and getattr(dataset, "target_transform", None) is None:
            classes = dataset.classes
            seen.values.add((classes if isinstance(classes, int) else len(classes)) - 1)
            continue
        for start in range(0, len(dataset), _SCANNED_AT_ONCE):
            stop = min(start + _SCANNED_AT_ONCE, len(dataset))
            samples = [dataset[index] for index in range(start, stop)]
            seen.values.update(_distinct_labels(own, samples, dataset))
    return seen


def _distinct_labels(own: OwnData, samples: list[Any], dataset: Any) -> list[int]:
    """The whole dataset behind a Subset may lack its transforms, so only the labels are used."""
    if own.collate or dataset is own.train or dataset is own.held_out:
        labels = own.batch(samples)[1]
    else:
        labels = own.batch([(0, userdata.inputs_and_labels(it)[1]) for it in samples])[1]
    return _first_tensor(labels, "labels").long().unique().tolist()


def _rare_samples(own: OwnData, sample_bytes: int) -> list[int]:
    """Samples are told apart by their least and their greatest label.

    Among equally rare values, as those of a regression are, the most extreme come first.
    """
    budget = min(_MOST_SAMPLES_SEARCHED, _MOST_BYTES_SEARCHED // max(sample_bytes, 1))
    searched = range(0, len(own.train), math.ceil(len(own.train) / max(budget, _SAMPLES_EXAMINED)))
    userdata.seed_everything(0)
    samples_with: dict[float, list[int]] = defaultdict(list)
    for index in searched:
        sample = own.train[index]
        if not own.collate:
            sample = (0, userdata.inputs_and_labels(sample)[1])  # This saves copying the inputs.
        labels = _first_tensor(own.batch([sample])[1], "labels")
        if labels.numel() and not labels.is_complex():
            for value in set(map(float, labels.float().nan_to_num(nan=-math.inf).aminmax())):
                samples_with[value].append(index)
    middle = median(samples_with or [0])
    rarest = sorted(samples_with, key=lambda it: (len(samples_with[it]), -abs(it - middle)))
    return list(dict.fromkeys(samples_with[value][0] for value in rarest))[:_RARE_SAMPLES]


def _metric_name(metric: Callable[..., Any] | None) -> str:
    if metric is None:
        return "accuracy"
    # A metric may be an object that can be called, which has no name of its own.
    name = getattr(metric, "__name__", type(metric).__name__).strip("<>")
    return "metric" if name == "lambda" else name
