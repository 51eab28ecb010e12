"""Checking that what the script will read is still what the benchmarked run read."""

import re
from pathlib import Path

from ddlbench.core.data import Code
from ddlbench.core.errors import InputError
from ddlbench.core.records import file_digest
from ddlbench.export.subject import Subject
from ddlbench.workloads import models, observation

_IMPORTS_DDLBENCH = re.compile(rb"^\s*(import|from)\s+ddlbench\b", re.MULTILINE)


def check(subject: Subject) -> None:
    data, model = subject.task.data, subject.task.model
    for code in users_code(subject):
        _check_code(code)
    models.check_files(model)
    # Since version 0.1.0, planning records at least one of these when it rehearses a model.
    if data.code and not (model.architecture or model.activation_bytes or model.library):
        raise InputError(
            "version 0.1.0 did not record how this dataset's loss is weighted; run the study "
            "again, and export that"
        )
    if data.location:
        prepared = subject.study / data.location
        if not any(prepared.glob("*_train.npy")):
            raise InputError(
                f"the prepared data is missing from {prepared}; run the study again to restore it"
            )
        if data.source and not (prepared / data.source).exists():
            raise InputError(f"{prepared / data.source} has moved since the study; put it back")


def users_code(subject: Subject) -> list[Code]:
    return [code for code in (subject.task.model.code, subject.task.data.code) if code]


def _check_code(code: Code) -> None:
    advice = "restore it, or run the study again"
    for name, digest in code.files.items() if code.root else ():
        path = Path(name)
        if not path.is_file():
            raise InputError(f"{path} has been moved or deleted since the study; {advice}")
        if file_digest(path) != digest:
            raise InputError(f"{path} has changed since the study; {advice}")
        if _IMPORTS_DDLBENCH.search(path.read_bytes()):
            raise InputError(f"{path} imports ddlbench, so a script that uses it would too")
    for name, input_digest in code.inputs.items():
        if observation.digest_of(name) != input_digest:
            raise InputError(
                f"{name}, which {Path(code.reference).name} reads, has changed since the study; "
                f"{advice}"
            )
