"""Recognising that a folder already holds a study's plan and report.

Planning has to import torch and inspect each model, which takes most of the time of a `run` that
has nothing to do. These checks need neither. Whenever they cannot be sure, they answer no.
"""

from pathlib import Path

from ddlbench.core import documents
from ddlbench.core import folder as folders
from ddlbench.core.resources import SHIPPED
from ddlbench.core.tasks import RunTask, load_task
from ddlbench.implementations.descriptions import IMPLEMENTATIONS
from ddlbench.study import stored
from ddlbench.study.configurations import configurations
from ddlbench.study.parameters import Study
from ddlbench.study.plan import Plan, Purpose, digest_of_inputs
from ddlbench.study.planners import as_asked
from ddlbench.study.sites import Site
from ddlbench.workloads import usercode


def has_current_report(study: Study, folder: Path) -> bool:
    """Whether the folder holds this study, with a report that is newer than all of its records."""
    report = documents.report_place(folder)
    notebooks = [documents.notebook(folder, it.stem) for it in SHIPPED.glob("notebooks/[1-4]_*")]
    others = [stored.document(folder), documents.results(folder), documents.answer(folder)]
    others += notebooks
    if not report.exists() or not all(document.place.exists() for document in others):
        return False
    if stored.is_edited(folder) or stored.planned_text(folder) != study.to_yaml():
        return False
    patterns = ("plan.json", "*/*/result.json", "verdicts/*.json")
    last_record = max(file.stat().st_mtime_ns for it in patterns for file in folder.glob(it))
    return report.stat().st_mtime_ns >= last_record


def stored_plan(study: Study, site: Site, folder: Path) -> Plan | None:
    """The folder's tasks, if planning again would give the same ones.

    No model is inspected, so this plan does not know which configurations are unsupported. They
    count as left to do, and a study that has any is therefore always planned again.
    """
    # A factory has to be called to know its data, the nodes in service change by the hour, and
    # another package can change without ddlbench knowing.
    has_dataset_factory = any(":" in entry for entry in study.datasets)
    has_plug_in = any(
        not IMPLEMENTATIONS[name].trainer.startswith("ddlbench.") for name in study.implementations
    )
    if has_dataset_factory or study.each_node or has_plug_in:
        return None
    record = folders.plan(folder)
    current = digest_of_inputs(study, site, Purpose.BENCHMARK, configurations(study, site, folder))
    if record.get("inputs") != current:
        return None
    try:
        tasks = [load_task(folder / path) for path in record["tasks"]]
    except FileNotFoundError:
        return None
    codes = [task.model.code for task in tasks if isinstance(task, RunTask) and task.model.code]
    for code in {code.reference: code for code in codes}.values():
        if code.packages or not usercode.has_same_inputs(code):
            return None  # The same text may now build another model.
    # A finished run's record is never rewritten, so it may predate `save_weights` and `verify`.
    tasks = [as_asked(task, study) if isinstance(task, RunTask) else task for task in tasks]
    return Plan(study, site, tasks=tasks)
