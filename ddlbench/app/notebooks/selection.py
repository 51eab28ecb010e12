"""The study and the folder that a notebook works on."""

import contextlib
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from ddlbench.analysis.labels import listed
from ddlbench.analysis.tables import Text
from ddlbench.app import kernel
from ddlbench.app.notebooks import parameters, places
from ddlbench.app.notebooks.parameters import Namespace, Parameters
from ddlbench.app.notebooks.places import FIRST_NOTEBOOK, Note
from ddlbench.core import paths, spelling
from ddlbench.core.errors import InputError
from ddlbench.study import stored
from ddlbench.study.parameters import Study, study_in


@dataclass(frozen=True, kw_only=True)
class Selection:
    study: Study
    #: What the study is called, or where it comes from.
    name: str
    folder: Path
    detach: bool

    def heading(self) -> Text:
        return heading(self.name, self.folder, self.study.to_yaml())


def heading(name: str, folder: Path, keys: str | None) -> Text:
    return Text(f"Study:  {name}\nFolder: {folder}\n\n{keys or ''}".strip(), tag="pre")


def in_folder(given: Parameters, folder: Path) -> Selection:
    """What the parameters mean if `folder` is the study folder."""
    if given.study_file:
        study, name = Study.load(given.study_file, **given.keys), given.study_file
    elif given.is_whole_study:
        study, name = Study(**given.keys), "the one that the parameters describe"
    elif kept := study_in(folder, given.keys):
        study, name = kept, "the one stored in this folder"
        if study == Study.load("quickstart"):
            name = "quickstart"
    else:
        study, name = Study.load("quickstart", **given.keys), "quickstart"
    if given.keys and (given.study_file or not given.is_whole_study):
        name += f", with the given {listed(list(given.keys))}"
    return Selection(study=study, name=name, folder=folder, detach=spelling.boolean(given.detach))


def first(namespace: Namespace) -> Selection:
    """The first notebook's selection. It is noted for the others."""
    if kernel.binding_parameters():
        return following(namespace)
    cell = parameters.last_parameter_cell(namespace)
    # If the parameters are refused, the other notebooks must not go on with an earlier study.
    note = Note(folder=None, study=None, cell=cell)
    try:
        given = parameters.read(namespace)
        selected = in_folder(given, _own_folder(given))
        folder, study = str(selected.folder), selected.study.to_yaml()
        note = Note(folder=folder, study=study, cell=cell)
    finally:
        note.save()
    return selected


def following(namespace: Namespace) -> Selection:
    """The selection of the second or third notebook. It is never a study that nobody asked for."""
    given = parameters.read(namespace)
    note = places.note()
    if given.out is None and note and not given.is_whole_study:
        return _as_noted(given, note)
    folder = _own_folder(given)
    if given.is_whole_study:
        selected = in_folder(given, folder)
        if given.out is None and note and note.folder and note.study == selected.study.to_yaml():
            return replace(selected, folder=Path(note.folder))
        return selected
    if not given.has_injected_keys:
        if given.out is None:
            raise InputError(f"no study has been prepared from {Path.cwd()}. {places.advice()}")
        if not (stored.planned_text(folder) or stored.is_edited(folder)):
            raise InputError(f"there is no study in {folder}. {places.advice(folder)}")
    return in_folder(given, folder)


def _own_folder(given: Parameters) -> Path:
    """A whole study starts a folder here. It must not take over one of the same name nearby."""
    out = given.out or places.DEFAULT
    return paths.absolute(out) if given.is_whole_study else places.locate(out)


def _as_noted(given: Parameters, note: Note) -> Selection:
    again = f"Run {FIRST_NOTEBOOK} to its end, or set `out` here"
    if note.is_outdated:
        raise InputError(f"the parameters in {FIRST_NOTEBOOK} have changed since it ran. {again}")
    if note.folder is None:
        raise InputError(f"{FIRST_NOTEBOOK} refused its parameters when it last ran. {again}")
    folder = Path(note.folder)
    if stored.planned_text(folder) != note.study:
        raise InputError(f"{folder} does not hold the study that {FIRST_NOTEBOOK} chose. {again}")
    selected = in_folder(given, folder)
    # This notebook plans too, and the next one must recognise the study that it leaves.
    replace(note, study=selected.study.to_yaml()).save()
    return replace(selected, name=f"{selected.name} (following {FIRST_NOTEBOOK})")


def warn_of_ignored(given: Parameters) -> list[Text]:
    """The warning to show, if there is one. papermill's user gets it in the terminal too."""
    if not given.ignored:
        return []
    values = ", ".join(f"{name} = {value!r:.60}" for name, value in given.ignored.items())
    warning = f"Ignored, because the injected parameters are the whole study: {values}."
    if sys.__stderr__ and kernel.papermill_arguments():
        with contextlib.suppress(OSError):
            print(f"\n{warning}", file=sys.__stderr__, flush=True)
    return [Text(warning, tag="strong")]
