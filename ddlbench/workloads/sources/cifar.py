"""The pickled batches in which CIFAR-10 and CIFAR-100 are published."""

import io
import pickle
from typing import Any, NamedTuple

import numpy as np

from ddlbench.core.errors import InputError, one_line
from ddlbench.workloads.sources.arrays import LabelledArrays, checked_arrays
from ddlbench.workloads.sources.contents import Request
from ddlbench.workloads.sources.filesets import find_set
from ddlbench.workloads.sources.tree import Folder, last_part

_FILES = [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]
_CIFAR_100_FILES = ["train", "test"]


class _CifarBatch(NamedTuple):
    images: np.ndarray
    labels: np.ndarray


def read(tree: Folder, request: Request) -> LabelledArrays | None:
    names = find_set(tree, {name: name for name in _FILES}, "CIFAR")
    label_key = "labels"
    if not names and _has_cifar_100(tree):
        names = find_set(tree, {name: name for name in _CIFAR_100_FILES}, "CIFAR-100")
        is_coarse = any(label.startswith("coarse") for label in request.labels)
        label_key = "coarse_labels" if is_coarse else "fine_labels"
    if not names:
        return None
    batches = {
        name: _parse(content, label_key, tree.describe(name)) for name, content in tree.read(names)
    }
    *train, test = (batches[name] for name in names)
    return checked_arrays(
        tree.path,
        x_train=np.concatenate([batch.images for batch in train]),
        y_train=np.concatenate([batch.labels for batch in train]),
        x_test=test.images,
        y_test=test.labels,
    )


def _has_cifar_100(tree: Folder) -> bool:
    """Its files are called train and test, so only their first byte tells them from others."""
    for name in tree.names:
        if last_part(name) in _CIFAR_100_FILES:
            with tree.open(name) as file:
                return file.read(1) == pickle.PROTO
    return False


def _parse(content: bytes, label_key: str, where: str) -> _CifarBatch:
    try:
        pickled = _ArrayUnpickler(io.BytesIO(content), encoding="latin1").load()
        fields = {
            key.decode() if isinstance(key, bytes) else key: value for key, value in pickled.items()
        }
        images = np.asarray(fields["data"]).reshape(-1, 3, 32, 32)
        return _CifarBatch(images, np.asarray(fields[label_key]))
    except Exception as error:
        raise InputError(f"{where} is not a whole CIFAR batch ({one_line(error)})") from None


class _ArrayUnpickler(pickle.Unpickler):
    """A pickle may name any function to run. This allows only those that build integer arrays."""

    def find_class(self, module: str, name: str) -> Any:
        # NumPy has moved its private functions between releases. An array knows where they are.
        array = np.zeros(1)
        allowed = {
            ("numpy", "ndarray"): np.ndarray,
            ("numpy", "dtype"): _integer_dtype,
            ("numpy", "_reconstruct"): array.__reduce__()[0],
            ("numpy", "_frombuffer"): array.__reduce_ex__(5)[0],
            ("numpy", "scalar"): array[0].__reduce__()[0],
            ("_codecs", "encode"): lambda text, encoding: text.encode("latin1"),
        }
        package = module.split(".")[0]
        if (package, name) not in allowed:
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}")
        return allowed[package, name]


def _integer_dtype(name: str, *flags: Any) -> np.dtype:
    if np.dtype(name).kind not in "ui":
        raise pickle.UnpicklingError(f"it holds an array of {name}")
    return np.dtype(name, *map(bool, flags))
