"""A study's plan, as the Design tab shows it."""

from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path

from ddlbench.advisor.search import Question
from ddlbench.analysis import hardware_advice
from ddlbench.analysis.labels import counted
from ddlbench.analysis.tables import Table, Text
from ddlbench.app import overview, workflow
from ddlbench.core import folder as folders
from ddlbench.core.options import TRAINING
from ddlbench.launch.execution import jobs_of
from ddlbench.study import hardware_files, scripts
from ddlbench.study.appraisal import appraise
from ddlbench.study.parameters import Study
from ddlbench.study.plan import Plan

_ALWAYS_SHOWN = ("implementation", "workers", "runs", "unsupported")
#: The table of runs has them all.
_MOST_REASONS_SHOWN = 3


def summary(study: Study, folder: Path, hardware: str | None = None) -> list[Text | Table]:
    """`folder` is where the study would run, and is only read. `hardware` replaces the site's."""
    earlier = folder if folders.is_study(folder) else None
    plan = workflow.plan_study(study, earlier=earlier)
    if study.autotune:
        return [Text("The plan: a search", "h4"), *overview.runs(plan)]
    jobs = jobs_of(plan, plan.to_do(earlier), earlier)
    runs = counted(len(plan.runs), "run")
    parts: list[Text | Table] = [*_advice(plan, hardware or plan.site.hardware, earlier)]
    parts += [Text(f"The plan: {runs} in {counted(len(jobs), 'job')}", "h4")]
    if earlier and (done := sum(task.is_done(earlier) for task in plan.runs)):
        parts.append(Text(f"The folder already has the results of {counted(done, 'run')}."))
    refused = Counter(
        (task.config.implementation, plan.unsupported[task.config.id])
        for task in plan.runs
        if task.config.id in plan.unsupported
    )
    for (name, reason), count in refused.most_common(_MOST_REASONS_SHOWN):
        parts.append(Text(f"{counted(count, 'run')} of {name} cannot be run: {reason}."))
    if plan.site.enforces_time_limits:
        parts.append(overview.cost_bound(jobs, study))
    return [*parts, *_narrowed(overview.runs(plan)), *map(Text, _in_words(overview.datasets(plan)))]


def _advice(plan: Plan, hardware: str | None, earlier: Path | None) -> list[Text | Table]:
    if not hardware or TRAINING not in plan.study.phase:
        return []
    if scripts.is_only_script(plan.study):
        return [Text(f"No prediction: {scripts.NOT_PREDICTABLE}.")]
    appraisals = appraise(plan.study, hardware_files.read(hardware), Question(), earlier, plan)
    return hardware_advice.narrow_sections(appraisals)


def _narrowed(section: list[Text | Table]) -> list[Text | Table]:
    """Half of a laptop's screen has room only for the columns in which the runs differ."""
    parts: list[Text | Table] = []
    for table in (part for part in section if isinstance(part, Table)):
        shared = {
            heading: cell
            for heading, cell in table.rows[0].items()
            if heading not in _ALWAYS_SHOWN and all(it.get(heading) == cell for it in table.rows)
        }
        rows = [{key: it for key, it in row.items() if key not in shared} for row in table.rows]
        parts += [Table(rows), Text(f"All have {_listed(shared)}.")] if shared else [table]
    return parts + [part for part in section if not isinstance(part, Table)]


def _in_words(section: list[Text | Table]) -> Iterator[str]:
    for part in section:
        if isinstance(part, Table):
            yield from (_dataset_in_words(row) for row in part.rows)
        else:
            yield part.text


def _dataset_in_words(row: Mapping[str, object]) -> str:
    facts = {heading: cell for heading, cell in row.items() if heading != "dataset"}
    return f"{row['dataset']}: {_listed(facts)}."


def _listed(cells: Mapping[str, object]) -> str:
    return ", ".join(f"{heading} {cell}" for heading, cell in cells.items() if cell is not None)
