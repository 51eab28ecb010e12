"""The exported folder. It replaces only files that an earlier export wrote and left unchanged."""

import json
import os
import textwrap
from dataclasses import dataclass
from pathlib import Path

from ddlbench.analysis.labels import counted, listed
from ddlbench.core import ownership, paths
from ddlbench.core.errors import InputError
from ddlbench.export import choosing, code, differences, inputs, job
from ddlbench.export.literals import LINE_LENGTH
from ddlbench.export.subject import Subject
from ddlbench.implementations.deepspeed_settings import engine_settings
from ddlbench.launch import launchers

#: Every file that an export may have, with what the README says about it.
_FILES = {
    "train.py": "the settings and the training loop",
    "job.sbatch": "the job script",
    "ds_config.json": "DeepSpeed's configuration",
    "study_model.py": "the model and its initial weights",
    "study_data.py": "the batches",
    "study_loss.py": "how the model is called, and its loss",
    "study_sources.py": "where your own files are imported from",
    "study_stages.py": "the pipeline's stages",
    "study_cutting.py": "what those need to run a part of the model",
    "study_workers.py": "starting the workers, showing progress and saving",
    "study_helpers.py": "the longer functions that train.py calls",
    "README.md": "this page",
}


@dataclass(frozen=True, kw_only=True)
class Export:
    folder: Path
    title: str
    #: The program that runs job.sbatch.
    submit: str
    warnings: list[str]
    differences: list[str]


def export(study: Path, folder: Path, config: str | None = None) -> Export:
    """Nothing is written until every file has been made, and is known to replace nobody's work."""
    folder = paths.storable(folder)
    if any(character in str(folder) for character in "\\\n\r"):
        raise InputError(
            f"{folder} has a backslash or a line break, which job scripts cannot carry"
        )
    subject = choosing.choose(paths.absolute(study), config)
    _check_is_free(folder)
    inputs.check(subject)
    site = job.site_of(subject)
    result = Export(
        folder=folder,
        title=_title(subject),
        submit=launchers.for_site(site).command,
        warnings=subject.warnings,
        differences=differences.of(subject, site),
    )
    files = code.python_files(subject)
    files["job.sbatch"] = job.script(subject, site, folder)
    if subject.config.implementation == "deepspeed":
        share = subject.mesh.share(rank=0, microbatches=subject.config.passes)
        sizes = [len(part) for part in share.samples(subject.config.global_batch)]
        settings = engine_settings(subject.config, sizes)
        files["ds_config.json"] = json.dumps(settings, indent=2) + "\n"
    files["README.md"] = _readme(subject, result, [name for name in _FILES if name in files])
    _write(folder, files)
    return result


def _title(subject: Subject) -> str:
    config = subject.config
    workers = counted(config.workers, "worker")
    return f"{config.model_label} on {config.data_label}, with {config.implementation} on {workers}"


def _readme(subject: Subject, result: Export, names: list[str]) -> str:
    task = subject.task
    needed = []
    for own in inputs.users_code(subject):
        needed += [own.reference.rpartition(":")[0], *(own.files if own.root else [])]
        needed += [name for name in own.inputs if not name.startswith("$")]
    if task.model.library and task.model.library.folder:
        needed.append(task.model.library.folder)
    if task.data.location:
        needed.append(str(subject.study / task.data.location))
    if task.data.source and Path(task.data.source).is_absolute():
        needed.append(task.data.source)
    weights = subject.study / task.path / "weights.pt"
    facts = {
        "subject": subject,
        "config": subject.config,
        "export": result,
        "files": {name: _FILES[name] for name in names},
        "needed": list(dict.fromkeys(needed)),
        "weights": weights if weights.is_file() else None,
        "wrap": lambda text: textwrap.fill(text, LINE_LENGTH, subsequent_indent="  "),
    }
    return code.render("README.md", facts)


def _check_is_free(folder: Path) -> None:
    """An earlier export may also hold other files, such as its weights and its logs."""
    if not os.path.lexists(folder):
        return
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder; choose another with --to")
    is_an_export = any(ownership.is_tracked(folder, folder / name) for name in _FILES)
    if not is_an_export and (entries := sorted(folder.glob("[!.]*"))):
        raise InputError(
            f"{folder} is not an earlier export, and holds {entries[0].name}; choose a new or an "
            "empty folder with --to"
        )
    if edited := [name for name in _FILES if not ownership.is_replaceable(folder, folder / name)]:
        raise InputError(
            f"{folder} has your own changes in {listed(edited)}, so nothing was written; move "
            "those, or choose another folder with --to"
        )


def _write(folder: Path, files: dict[str, str]) -> None:
    try:
        for name in _FILES:
            if name in files:
                ownership.write(folder, folder / name, files[name])
            else:
                (folder / name).unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"{folder} cannot be written: {error.strerror}") from None
