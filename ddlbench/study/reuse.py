"""Recognising that a folder already holds a study's plan and report.

Planning has to import torch and inspect each model, which takes most of the time of a `run` that
has nothing to do. These checks need neither. Whenever they cannot be sure, they answer no.
"""

from pathlib import Path

from ddlbench.core import folder as folders
from ddlbench.core.resources import SHIPPED
from ddlbench.core.tasks import ModelTask, load_task
from ddlbench.study.configurations import configurations
from ddlbench.study.parameters import Study
from ddlbench.study.plan import Plan, Purpose, digest_of_inputs
from ddlbench.study.sites import Site


def has_current_report(study: Study, folder: Path) -> bool:
    """Whether the folder holds this study, with a report that is newer than all of its records."""
    notebooks = [folder / "notebooks" / file.name for file in SHIPPED.glob("notebooks/[1-4]_*")]
    outputs = [folder / "report.html", folder / "results.csv", *notebooks]
    tasks = [folder / path for path in folders.plan(folder)["tasks"]]
    # A folder's time changes when a file is added to it, removed from it or replaced.
    inputs = [folder / "plan.json", *tasks, *folder.glob("verdicts")]
    study_file = folder / "study.yaml"
    if not all(path.exists() for path in [study_file, *outputs, *inputs]):
        return False
    results = [task / "result.json" for task in tasks if (task / "result.json").exists()]
    newest_input = max(path.stat().st_mtime_ns for path in inputs + results)
    is_current = (folder / "report.html").stat().st_mtime_ns >= newest_input
    return is_current and study_file.read_bytes() == study.to_yaml().encode()


def stored_plan(study: Study, site: Site, folder: Path) -> Plan | None:
    """The folder's plan, if planning again would give the same one. It has no inspected models."""
    has_dataset_factory = any(":" in entry for entry in study.datasets)
    # A factory has to be called to know its data, and the nodes in service change by the hour.
    if has_dataset_factory or study.each_node:
        return None
    stored = folders.plan(folder)
    current = digest_of_inputs(study, site, Purpose.BENCHMARK, configurations(study, site, folder))
    if stored.get("inputs") != current:
        return None
    plan = Plan(study, site)
    for path in stored["tasks"]:
        try:
            task = load_task(folder / path)
        except FileNotFoundError:
            return None
        plan.tasks.append(task)
        outcome = folders.outcome(folder / path)
        if outcome["status"] == "unsupported":
            # What a user's model can do may depend on files and packages that are not known here.
            if isinstance(task, ModelTask) and task.model.code:
                return None
            # The worker too can find a run unsupported. Planning would have it tried again.
            if "started_at" in outcome or "job_id" in outcome:
                return None
            plan.unsupported[task.config.id] = outcome["reason"] or ""
    return plan
