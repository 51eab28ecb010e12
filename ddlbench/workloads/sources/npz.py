"""A file that numpy.savez wrote, with x_train, y_train, x_test and y_test."""

import zipfile
import zlib
from pathlib import Path

import numpy as np

from ddlbench.core.errors import InputError
from ddlbench.workloads.sources.arrays import ARRAY_NAMES, LabelledArrays, checked_arrays


def read(path: Path) -> LabelledArrays | None:
    if path.suffix.lower() != ".npz":
        return None
    try:
        # Unpickling could run code from the file.
        with np.load(path, allow_pickle=False) as file:
            stored_names = _stored_names(path, file.files)
            arrays = {name: file[stored] for name, stored in stored_names.items()}
    except InputError:
        # It is a ValueError too, but it already has its message.
        raise
    except (ValueError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        if "Object arrays" in str(error):
            problem = "holds Python objects, which are never loaded; save numbers or strings"
        else:
            problem = "is truncated, or was not written by numpy.savez"
        raise InputError(f"{path} {problem}") from None
    return checked_arrays(path, **arrays)


def _stored_names(path: Path, in_file: list[str]) -> dict[str, str]:
    """What the file calls each array. Case is ignored, and val or valid can stand in for test."""
    by_lower_case = {name.lower(): name for name in in_file}
    stored_names: dict[str, str] = {}
    for name in ARRAY_NAMES:
        for spelling in (name, name.replace("test", "val"), name.replace("test", "valid")):
            if spelling in by_lower_case:
                stored_names.setdefault(name, by_lower_case[spelling])
    if missing := [name for name in ARRAY_NAMES if name not in stored_names]:
        present = ", ".join(in_file) or "nothing"
        raise InputError(f"{path} lacks {', '.join(missing)}; it has {present}")
    return stored_names
