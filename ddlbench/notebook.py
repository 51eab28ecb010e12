"""What the notebooks call."""

import ast
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from IPython.display import display

from ddlbench.analysis import report, results
from ddlbench.analysis.outcomes import brief, tally
from ddlbench.analysis.sections import Analysis
from ddlbench.analysis.tables import Table, Text
from ddlbench.app import overview
from ddlbench.app.progress import Progress
from ddlbench.core import folder as folders
from ddlbench.core import records, spelling
from ddlbench.core.config import dataset_label
from ddlbench.core.errors import InputError, one_line, unknown
from ddlbench.core.records import Record
from ddlbench.study.parameters import Study
from ddlbench.study.plan import Purpose
from ddlbench.worker.supervisor import describe_check

if TYPE_CHECKING:
    from ddlbench.study.plan import Plan


def parameters(namespace: dict[str, Any]) -> dict[str, Any]:
    """The study keys that a notebook's parameters set. papermill only warns of a misspelt one."""
    cells = [cell for cell in namespace.get("In", []) if cell.startswith("# Parameters")]
    statements = ast.parse(cells[-1]).body if cells else []
    names = [ast.unparse(s.targets[0]) for s in statements if isinstance(s, ast.Assign)]
    own = ("out", "study_file", "more_folders", "detach", "public")
    given = {name: namespace.get(name) for name in [*Study.model_fields, *names] if name not in own}
    given = {name: value for name, value in given.items() if value is not None}
    try:
        return Study.by_key(given)
    except InputError:
        if misspelt := [n for n in given if n.lower() not in Study.model_fields]:
            raise InputError(
                unknown("parameter", misspelt[0], [*Study.model_fields, *own])
            ) from None
        raise


def study_of(namespace: dict[str, Any]) -> Study:
    """Parameters that name what to train are a whole study. Any others change an existing one:
    `study_file`, or else the study in `out`, or else the quickstart."""
    given, stored = parameters(namespace), Path(str(namespace["out"])).expanduser() / "study.yaml"
    if namespace.get("study_file"):
        return Study.load(namespace["study_file"], **given)
    if given.keys() & {"implementations", "datasets", "models"}:
        return Study(**given)
    return Study.load(stored if stored.exists() else "quickstart", **given)


def analysis_of(namespace: dict[str, Any]) -> Analysis:
    import altair as alt

    parameters(namespace)  # a misspelt `out` would otherwise show another study
    more = namespace.get("more_folders") or []
    studies = [str(namespace["out"]), *([more] if isinstance(more, str) else more)]
    # Altair's own renderer fetches its scripts, so a user's added charts would be blank offline.
    alt.renderers.register("ddlbench", lambda chart, **_: report.bundle(chart))
    alt.renderers.enable("ddlbench")
    return Analysis(*studies, public=spelling.boolean(namespace.get("public") or False))


def prepare(study: Study, out: str | Path) -> "Plan":
    """Check everything, fetch and prepare the data, and write the plan. Nothing is submitted."""
    from ddlbench.app.workflow import plan_study

    folder = folders.claim(str(out))
    with folders.lock(folder):
        plan = plan_study(study, folder)
        plan.save(folder)
    return plan


def models(study: Study, out: str | Path) -> list[Any]:
    from ddlbench.analysis.charts import along_the_model

    parts = []
    for (model, dataset), workload in prepare(study, out).inspections.items():
        title = f"{model} on {dataset}"
        try:
            layers = [] if isinstance(workload, str) else workload.summary()
        except Exception as error:  # a user's model; its runs will show what is wrong with it
            layers, workload = [], f"No summary: {one_line(error)}"
        if layers:
            *heading, table = overview.model(title, layers)
            parts += [*heading, along_the_model(layers, title), table]
        else:
            parts += [Text(title, "h3"), Text(str(workload))]
    return parts


def benchmark(study: Study, out: str | Path, detach: bool | str = False) -> Table:
    """Submit what is missing or failed, and follow it unless told to detach."""
    from ddlbench.launch import execution

    plan, folder = prepare(study, out), folders.claim(str(out))
    with folders.lock(folder):
        progress = Progress(plan, folder)
        if spelling.boolean(detach):
            print(f"{execution.detach(plan, folder)} jobs are in the queue.", flush=True)
        else:
            execution.execute(plan, folder, progress)
    return Table([{"outcome": tally(brief(folder))}])


def profile(study: Study, out: str | Path) -> None:
    """Write the plan, and launch only the short profiles that advice needs and the folder lacks."""
    from ddlbench.app.workflow import plan_study
    from ddlbench.launch.execution import execute
    from ddlbench.launch.queue import Queue

    if "training" not in study.phase:
        raise InputError("only training is predicted, and this study has none")
    folder = folders.claim(str(out))
    with folders.lock(folder):
        plan, queue = plan_study(study, folder, Purpose.ADVISE), Queue(folder)
        queue.refresh()
        instead = f"use `ddlbench advise {out}`, or another --out"
        if not all(job.name.startswith("profile-") for job in queue.jobs):
            raise InputError(f"{out} has jobs in the queue; {instead}")
        left_out = set(folders.plan(folder)["tasks"]) - {spec.path for spec in plan.tasks}
        if any(
            path.startswith("runs/") and records.is_finished(folder / path) for path in left_out
        ):
            raise InputError(f"{out} has results that this study would put aside; {instead}")
        plan.save(folder)
        if plan.to_do(folder):
            execute(plan, folder, Progress(plan, folder))


def check(study: Study, out: str | Path) -> list[Record]:
    """Verify each implementation on the study's own workloads, afresh, and give the verdicts."""
    from ddlbench.app.workflow import plan_study
    from ddlbench.launch.execution import execute

    folder = folders.claim(out)
    if any(path.startswith("runs/") for path in folders.plan(folder)["tasks"]):
        raise InputError(f"{out} holds a study; give verify a folder of its own")
    with folders.lock(folder):
        plan = plan_study(study, folder, Purpose.VERIFY)
        for spec in (task for task in plan.tasks if not task.is_preparation):
            records.reset(folder / spec.path)
        plan.save(folder)
        execute(plan, folder, Progress(plan, folder))
    verdicts = []
    for _, spec, outcome in results.tasks(folder, "checks"):
        config, status = spec.config, outcome["status"]
        about = describe_check(spec)
        about["model"] = f"{config.model} on {dataset_label(config.dataset, config.synthetic)}"
        about["layout"] = config.layout and outcome.get("layout", config.layout)
        if status != "ok":
            about["verified"] = None if status in ("unsupported", "unavailable") else False
        verdicts.append(outcome | about)
    return verdicts


def show(parts: Iterable[Any]) -> None:
    for part in parts:
        display(part)
