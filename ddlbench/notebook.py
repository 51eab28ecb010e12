"""What the notebooks call. Users keep edited copies of those, so these names are public."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from IPython.display import display

from ddlbench.analysis.outcomes import brief, tally
from ddlbench.analysis.pictures import PAINTER
from ddlbench.analysis.tables import Table, Text
from ddlbench.app import kernel, model_summary, overview, proposing, workflow
from ddlbench.app.kernel import SHARED_KERNEL
from ddlbench.app.notebooks import places, selection
from ddlbench.app.notebooks.parameters import Namespace, from_values, read, with_headings
from ddlbench.app.notebooks.selection import Selection
from ddlbench.app.workflow import profile
from ddlbench.app.workflow import verify as check
from ddlbench.core import paths, spelling
from ddlbench.study import stored
from ddlbench.study.parameters import Study
from ddlbench.study.plan import Plan

if TYPE_CHECKING:
    from ddlbench.analysis.proposal.page import Proposal
    from ddlbench.analysis.sections import Analysis

__all__ = [
    "analysis_of",
    "benchmark",
    "check",
    "choose_study",
    "chosen_study",
    "models",
    "overview",
    "parameters",
    "prepare",
    "profile",
    "proposal_of",
    "show",
    "sources",
    "study_of",
]

#: Under `ddlbench run`, the plan that the first notebook made, by its folder.
_shared_plans: dict[str, Plan] = {}


def parameters(namespace: Namespace) -> dict[str, Any]:
    """The study keys that a notebook's parameters set. Pass the notebook's `globals()`."""
    return read(namespace).keys


def choose_study(namespace: Namespace) -> Selection:
    """Show and return the `study` and `folder` of the first notebook. Pass its `globals()`.

    If `study_file` is set, the other parameters modify it. Otherwise, parameters that name
    implementations, datasets or models are a whole study. Other parameters modify the study stored
    in `out`. If there is none, they modify the quickstart.
    """
    namespace = with_headings(namespace)
    return _shown(selection.first(namespace), namespace)


def chosen_study(namespace: Namespace) -> Selection:
    """Like `choose_study`, but by default this is the study that the first notebook prepared."""
    return _shown(selection.following(namespace), namespace)


def study_of(namespace: Namespace) -> Study:
    """Like `choose_study`, but for a notebook that stands alone, and has its own `out`."""
    given = read(namespace)
    selected = selection.in_folder(given, paths.absolute(given.out or places.DEFAULT))
    return _shown(selected, namespace).study


def _shown(selected: Selection, namespace: Namespace) -> Selection:
    show([selected.heading(), *selection.warn_of_ignored(read(namespace))])
    return selected


def prepare(study: Study, out: str | Path) -> Plan:
    """Check the study, fetch and prepare its data, and save the plan. Nothing is submitted."""
    with _as_commanded(study, out) as (study, out):
        return _plan(study, out, summarise=False)


def models(study: Study, out: str | Path) -> list[Any]:
    """A text, a chart and a table of layers for each of the study's models."""
    with _as_commanded(study, out) as (study, out):
        return model_summary.of_plan(_plan(study, out, summarise=True))


def benchmark(study: Study, out: str | Path, detach: bool | str = False) -> Table:
    """Submit the tasks that are missing or failed, and follow them unless told to detach."""
    PAINTER.stop()  # Its memory is not needed while the jobs run, which may be for days.
    if binding := kernel.binding_parameters():
        detach = binding.get("detach", False)
    with _as_commanded(study, out) as (study, out):
        plan = _plan(study, out, summarise=False)
        workflow.benchmark(plan, str(out), spelling.boolean(detach))
    return Table([{"outcome": tally(brief(paths.expanded(str(out))))}])


@contextmanager
def _as_commanded(study: Study, out: str | Path) -> Iterator[tuple[Study, str | Path]]:
    """Under `ddlbench run`, the command's study and folder hold, whatever a cell has done."""
    with kernel.as_started():
        binding = kernel.binding_parameters()
        if binding and (given := from_values(binding)).is_whole_study:
            commanded = Study(**given.keys), binding["out"]
            if (study, str(out)) != commanded:
                show([Text("A cell chose another study or folder. That is ignored.", "strong")])
            yield commanded
        else:
            yield study, out


def _plan(study: Study, out: str | Path, summarise: bool) -> Plan:
    # A person may edit a model or the data between two cells, so their notebooks plan each time.
    if SHARED_KERNEL not in os.environ:
        return workflow.prepare(study, str(out), summarise)
    plan = _shared_plans.get(str(out))
    if plan is None or plan.study != study:
        plan = _shared_plans[str(out)] = workflow.prepare(study, str(out), summarise=True)
    return plan


def analysis_of(namespace: Namespace) -> "Analysis":
    """The analysis of the folders that a notebook's parameters name. Pass its `globals()`.

    Without `out`, that is the first notebook's folder or the quickstart's, whichever is the later.
    """
    # These take seconds to import, and the first notebook does not need them.
    import altair as alt

    from ddlbench.analysis import report
    from ddlbench.analysis.sections import Analysis

    given = read(namespace)
    others = given.more_folders
    others = [others] if isinstance(others, str | Path) else others
    studies = [places.locate(given.out) if given.out else places.latest()]
    studies += [places.locate(str(other)) for other in others]
    for study in studies:
        places.check_is_study(study)
    # Altair's own renderer fetches its scripts, so charts that a user adds would be blank offline.
    alt.renderers.register("ddlbench", lambda chart, **_: report.bundle(chart))
    alt.renderers.enable("ddlbench")
    is_public = spelling.boolean(given.public)
    # Only the command that started the kernel knows whether it may write into the study.
    return Analysis(*studies, public=is_public, read_only=SHARED_KERNEL in os.environ)


def proposal_of(out: str | Path | None, **asked: Any) -> "Proposal":
    """The proposal for a study folder. `asked` are the flags of `ddlbench proposal`."""
    folder = places.locate(str(out)) if out else places.latest()
    places.check_is_study(folder)
    return proposing.proposal_for(folder, **asked)


def sources(analysis: "Analysis") -> list[Text]:
    """Each study of an analysis, with its folder and its keys. A public one gives neither away."""
    if analysis.public:
        return [Text(f"Studies: {', '.join(analysis.studies.values())}.")]
    return [
        selection.heading(name, folder, stored.planned_text(folder))
        for folder, name in analysis.studies.items()
    ]


def show(parts: Iterable[Any]) -> None:
    for part in parts:
        display(part)
