"""What is said while a study runs."""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from IPython.core.getipython import get_ipython
from IPython.display import display

from ddlbench.analysis import outcomes
from ddlbench.analysis.tables import figure
from ddlbench.core import records
from ddlbench.core.config import dataset_label
from ddlbench.core.records import Record
from ddlbench.core.tasks import Task
from ddlbench.study.plan import Purpose

if TYPE_CHECKING:
    from ddlbench.launch.queue import Queue
    from ddlbench.study.plan import Plan


class Progress:
    """Prints a line for each task that ends, and in a notebook keeps a live table of the jobs."""

    def __init__(self, plan: "Plan", folder: Path) -> None:

        self.folder, self.waiting = folder, {spec.path: spec for spec in plan.to_do(folder)}
        self.total, self.seen = len(self.waiting), set[str]()
        self.live: Any = None
        self.shown, self.said = "", set[str]()
        self.earlier: dict[str, Record] = {}  # the environment of each implementation's results
        ended = []
        runs = [] if plan.purpose is Purpose.ADVISE else plan.runs
        for spec in (spec for spec in runs if spec.path not in self.waiting):
            result = records.read(folder / spec.path / "result.json") or {}
            if result.get("status") in records.FINISHED:
                ended.append(result["ended_at"])
                self.earlier[spec.config.implementation] = result["environment"]
        if ended:
            dates = [time.strftime("%Y-%m-%d %H:%M", time.localtime(f(ended))) for f in (min, max)]
            self._say(f"Reusing {len(ended)} results from {' to '.join(dict.fromkeys(dates))}.")
        for site in {found["site"] for found in self.earlier.values()} - {plan.site.name}:
            self._say(f"WARNING: results from site {site} are reused; for new ones, change --out.")
        self._say(
            f"Launching {self.total} on {plan.site.name}." if self.total else "Nothing to run."
        )

    def __call__(self, queue: "Queue") -> None:
        in_jobs = queue.task_paths
        # While jobs are open, only their tasks can have news.
        watched = self.seen | in_jobs if in_jobs else set(self.waiting)
        self.seen = in_jobs
        for path in sorted(watched & self.waiting.keys()):
            if result := records.read(self.folder / path / "result.json"):
                spec = self.waiting.pop(path)
                self._say(f"[{self.total - len(self.waiting)}/{self.total}] {_line(spec, result)}")
                if spec.kind == "run" and "environment" in result:
                    self._warn_of_change(spec.config.implementation, result["environment"])
        waits = {job.detail for job in queue.jobs if "(" in job.detail}  # PENDING (reason)
        if queue.trouble:
            waits.add(queue.trouble)
        for wait in sorted(waits):
            self._say(f"Waiting: {wait}")
        if repr(table := outcomes.jobs(queue.jobs)) != self.shown and get_ipython():
            self.shown = repr(table)
            self.live = self.live or display(table, display_id=True)
            self.live.update(table)

    def _warn_of_change(self, implementation: str, now: Record) -> None:
        before = self.earlier.setdefault(implementation, now)
        if changed := "; ".join(outcomes.changes(before, now)):
            self._say(f"WARNING: not pooled with earlier results, as these changed: {changed}.")

    def _say(self, line: str) -> None:
        if line not in self.said:
            self.said.add(line)
            print(line, flush=True)


def _line(spec: Task, result: Record) -> str:
    config = spec.config
    what = f"{config.model} on {dataset_label(config.dataset, config.synthetic)}"
    what = "collectives" if config.phase == "collectives" else what
    if spec.kind == "profile":
        what = f"profile of {what}"
    elif spec.kind == "doctor":
        what = "the doctor's task"
    else:
        turn = f"repeat {spec.repeat}" if spec.kind == "run" else spec.kind
        node = f", {spec.node}" if spec.node else ""
        what = f"{config.implementation} x{config.workers}, {what}, {turn}{node}"
    facts = [result["status"].upper() if result["status"] != "ok" else "ok", result["reason"]]
    if spec.kind == "run" and result.get("samples_per_second"):
        facts.append(f"{figure(result['samples_per_second'])} samples/s")
    if result.get("accuracy") is not None:
        facts.append(f"{result['accuracy']:.1%} accuracy")
    if result.get("perplexity"):
        facts.append(f"perplexity {figure(result['perplexity'])}")
    return f"{what}: {', '.join(filter(None, facts))}"
