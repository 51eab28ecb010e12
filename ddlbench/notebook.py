"""What the notebooks call."""

import ast
import base64
import time
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from IPython.core.getipython import get_ipython
from IPython.display import display

from ddlbench import records
from ddlbench.analysis import overview, results
from ddlbench.analysis.report import CHART
from ddlbench.analysis.sections import Analysis, tally
from ddlbench.analysis.tables import Table, Text, figure
from ddlbench.errors import InputError, one_line, unknown
from ddlbench.records import Record
from ddlbench.spec import Spec, dataset_label
from ddlbench.study import folder as folders
from ddlbench.study.parameters import Study

if TYPE_CHECKING:
    from ddlbench.launch.queue import Queue
    from ddlbench.study.plan import Plan


def parameters(namespace: dict[str, Any]) -> dict[str, Any]:
    """The study keys that a notebook's parameters set. papermill only warns of a misspelt one."""
    cells = [cell for cell in namespace.get("In", []) if cell.startswith("# Parameters")]
    statements = ast.parse(cells[-1]).body if cells else []
    names = [ast.unparse(s.targets[0]) for s in statements if isinstance(s, ast.Assign)]
    own = ("out", "study_file", "more_folders")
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
    parameters(namespace)  # a misspelt `out` would otherwise show another study
    more = namespace.get("more_folders") or []
    return Analysis(str(namespace["out"]), *([more] if isinstance(more, str) else more))


def prepare(study: Study, out: str | Path) -> "Plan":
    """Check everything, fetch and prepare the data, and write the plan. Nothing is submitted."""
    from ddlbench.study.plan import make_plan

    folder = folders.claim(str(out))
    with folders.lock(folder):
        plan = make_plan(study, folder)
        plan.save(folder)
    return plan


def models(study: Study, out: str | Path) -> list[Any]:
    from ddlbench.analysis.charts import along_the_model

    parts = []
    for (model, dataset), workload in prepare(study, out).workloads.items():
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


def benchmark(study: Study, out: str | Path) -> Table:
    """Submit what is missing or failed, and follow it."""
    from ddlbench.launch.execution import execute

    plan, folder = prepare(study, out), folders.claim(str(out))
    with folders.lock(folder):
        execute(plan, folder, Progress(plan, folder))
    return Table([{"outcome": tally(results.rows(folder))}])


def check(study: Study, out: str | Path) -> list[Record]:
    """Verify each implementation on the study's own workloads, afresh, and give the verdicts."""
    from ddlbench.launch.execution import execute
    from ddlbench.study.plan import make_plan

    folder = folders.claim(out)
    if any(path.startswith("runs/") for path in folders.plan(folder)["tasks"]):
        raise InputError(f"{out} holds a study; give verify a folder of its own")
    with folders.lock(folder):
        plan = make_plan(study, folder, only_verify=True)
        for spec in plan.of_kind("verify"):
            records.reset(folder / spec.path)
        execute(plan, folder, Progress(plan, folder))
    verdicts = []
    for _, spec, outcome in results.tasks(folder, "checks"):
        config, status = spec.config, outcome["status"]
        about = {"implementation": config.implementation, "workers": config.workers}
        about["model"] = f"{config.model} on {dataset_label(config.dataset, config.synthetic)}"
        about["layout"] = config.layout and outcome.get("layout", config.layout)
        if status != "ok":
            about["verified"] = None if status in ("unsupported", "unavailable") else False
        verdicts.append(outcome | about)
    return verdicts


def show(parts: Iterable[Any], if_empty: str = "") -> None:
    """Charts carry a picture too, for viewers that run no scripts."""
    import vl_convert

    for part in list(parts) or [Text(if_empty)]:
        if hasattr(part, "to_dict"):
            chart = part.to_dict()
            picture = base64.b64encode(vl_convert.vegalite_to_png(chart)).decode()
            display({CHART: chart, "image/png": picture, "text/plain": "A chart"}, raw=True)
        else:
            display(part)


class Progress:
    """Prints a line for each task that ends, and in a notebook keeps a live table of the jobs."""

    def __init__(self, plan: "Plan", folder: Path) -> None:
        from ddlbench.launch.execution import to_do

        self.folder, self.waiting = folder, {spec.path: spec for spec in to_do(plan, folder)}
        self.total, self.seen = len(self.waiting), set[str]()
        self.live: Any = None
        self.shown, self.waits = "", set[str]()
        runs = [spec for spec in plan.of_kind("run") if spec.path not in self.waiting]
        outcomes = [folders.outcome(folder / spec.path) for spec in runs]
        if ended := [o["ended_at"] for o in outcomes if o["status"] in records.FINISHED]:
            first, last = (
                time.strftime("%Y-%m-%d %H:%M", time.localtime(f(ended))) for f in (min, max)
            )
            print(
                f"Reusing {len(ended)} results from {first}" + f" to {last}" * (first != last) + "."
            )
        print(
            f"Launching {self.total} on {plan.site.name}." if self.total else "Nothing to run.",
            flush=True,
        )

    def __call__(self, queue: "Queue") -> None:
        in_jobs = {path for job in queue.jobs for path in job["tasks"]}
        # While jobs are open, only their tasks can have news.
        watched = self.seen | in_jobs if queue.jobs else set(self.waiting)
        self.seen = in_jobs
        for path in sorted(watched & self.waiting.keys()):
            if result := records.read(self.folder / path / "result.json"):
                line = _line(self.waiting.pop(path), result)
                print(f"[{self.total - len(self.waiting)}/{self.total}] {line}", flush=True)
        waits = {job["detail"] for job in queue.jobs if "(" in job["detail"]} | {
            queue.trouble or ""
        }
        for wait in sorted(waits - self.waits - {""}):
            print(f"Waiting: {wait}", flush=True)
        self.waits |= waits
        table = Table(
            [{"job": j["name"], "id": j["job_id"], "state": j["detail"]} for j in queue.jobs]
        )
        if repr(table) != self.shown and get_ipython():
            self.shown = repr(table)
            self.live = self.live or display(table, display_id=True)
            self.live.update(table)


def _line(spec: Spec, result: Record) -> str:
    config = spec.config
    what = f"{config.model} on {dataset_label(config.dataset, config.synthetic)}"
    if spec.kind == "profile":
        what = f"profile of {what}"
    else:
        turn = f"repeat {spec.repeat}" if spec.kind == "run" else spec.kind
        what = f"{config.implementation} x{config.workers}, {what}, {turn}"
    facts = [result["status"].upper() if result["status"] != "ok" else "ok", result["reason"]]
    if spec.kind == "run" and result.get("samples_per_second"):
        facts.append(f"{figure(result['samples_per_second'])} samples/s")
    if result.get("accuracy") is not None:
        facts.append(f"{result['accuracy']:.1%} accuracy")
    return f"{what}: {', '.join(filter(None, facts))}"
