"""What is shown while a study runs."""

import sys
import time
from pathlib import Path
from typing import Any

from ddlbench.analysis import labels, outcomes
from ddlbench.analysis.tables import figure
from ddlbench.app.status import jobs_table
from ddlbench.core import folder as folders
from ddlbench.core import records, replacement
from ddlbench.core.outcomes import Environment, Outcome
from ddlbench.core.tasks import RunTask, ScriptTask, Task, TrialTask
from ddlbench.implementations.own_keys import changes
from ddlbench.launch.queue import Queue
from ddlbench.study.plan import Plan, Purpose
from ddlbench.study.scripts import NOT_VERIFIABLE


class Progress:
    """Prints a line for each task that ends. In a notebook, it also keeps a table of the jobs."""

    def __init__(self, plan: Plan, folder: Path) -> None:
        self._plan = plan
        self._folder = folder
        self._unfinished = {task.path: task for task in plan.to_do(folder)}
        self._total = len(self._unfinished)
        self._last_in_jobs: set[str] = set()
        self._printed: set[str] = set()
        #: The environment of the results so far, by `_software_user`.
        self._environments: dict[tuple[str | None, ...], Environment] = {}
        self._display: Any = None
        self._displayed_text = ""

    def announce(self) -> None:
        """Say which results are reused, and how much is left to run."""
        site = self._plan.site
        runs = [] if self._plan.purpose is Purpose.ADVISE else self._plan.runs
        end_times = []
        for task in runs:
            outcome = folders.outcome(self._folder / task.path)
            if task.path not in self._unfinished and outcome["status"] in records.FINISHED:
                end_times.append(outcome["ended_at"])
                self._environments[_software_user(task)] = outcome["environment"]
        if end_times:
            self.say(f"Reusing {_counted(len(end_times), 'result')} from {_period(end_times)}.")
        for name in {environment["site"] for environment in self._environments.values()}:
            if name != site.name:
                self.say(
                    f"WARNING: results from site {name} are reused. For new ones, change --out."
                )
        if self._plan.purpose is Purpose.VERIFY and self._plan.study.script:
            self.say(f"The script is left out: {NOT_VERIFIABLE}.")
        if self._total:
            place = "this machine" if site.is_one_machine else site.name
            self.say(f"Starting {_counted(self._total, 'task')} on {place}.")
        else:
            self.say("Nothing to run.")

    def update(self, queue: Queue) -> None:
        """Report what has happened since the last call."""
        # While jobs are open, only their tasks can have news, so the others are not read.
        in_jobs = queue.task_paths
        watched = self._last_in_jobs | in_jobs if in_jobs else set(self._unfinished)
        self._last_in_jobs = in_jobs
        for path in sorted(watched & self._unfinished.keys()):
            if outcome := self._final_outcome(self._unfinished[path], path in in_jobs):
                self._report(self._unfinished.pop(path), outcome)
        while queue.news:
            self.say(queue.news.pop(0))
        # Slurm gives a reason in brackets, as in PENDING (Resources).
        reasons = {job.detail for job in queue.jobs if "(" in job.detail}
        if queue.trouble:
            reasons.add(queue.trouble)
        for reason in sorted(reasons):
            self.say(f"Waiting: {reason}")
        self._show_jobs(queue)

    def _final_outcome(self, task: Task, has_open_job: bool) -> Outcome | None:
        """None while the task runs, or while another job may yet take it up."""
        task_folder = self._folder / task.path
        working_folder = records.working_folder(task_folder)
        if not (working_folder / "result.json").exists():
            return None
        outcome = folders.outcome(working_folder)
        is_replacement = working_folder != task_folder
        if has_open_job:
            may_continue = isinstance(task, RunTask) and task.save_every
            if is_replacement or replacement.unrepeated_disturbance(task_folder):
                return None
            if may_continue and outcome["status"] == "failed":
                return None
        if is_replacement:
            outcome["reason"] = f"{outcome.get('reason')}; the earlier result is kept"
        return outcome

    def _report(self, task: Task, outcome: Outcome) -> None:
        done = self._total - len(self._unfinished)
        title = task.title
        if self._plan.study.autotune and isinstance(task, RunTask | TrialTask):
            named = labels.always_named(task.config)  # The title has these already.
            chosen = [name for name in changes(task.config) if name not in named]
            title = labels.bracketed(title, labels.describe(task.config, chosen))
        self.say(f"[{done}/{self._total}] {title}: {_summary(task, outcome)}")
        if task.subfolder == RunTask.subfolder and "environment" in outcome:
            now = outcome["environment"]
            before = self._environments.setdefault(_software_user(task), now)
            if changed := "; ".join(outcomes.changes(before, now)):
                self.say(
                    f"WARNING: not pooled with earlier results, because these changed: {changed}."
                )

    def _show_jobs(self, queue: Queue) -> None:
        ipython = sys.modules.get("IPython")
        table = jobs_table(queue.jobs)
        if ipython and ipython.get_ipython() and repr(table) != self._displayed_text:
            self._displayed_text = repr(table)
            self._display = self._display or ipython.display.display(table, display_id=True)
            self._display.update(table)

    def say(self, line: str) -> None:
        """Each line is printed only once."""
        if line not in self._printed:
            self._printed.add(line)
            print(line, flush=True)


def _software_user(task: Task) -> tuple[str | None, ...]:
    """Runs that differ in any of these may use other libraries, though nothing has changed."""
    config = task.config
    return config.implementation, config.backend, config.device, config.model, config.dataset


def _summary(task: Task, outcome: Outcome) -> str:
    status = outcome["status"]
    facts = [status if status == "ok" else status.upper()]
    if reason := outcome.get("reason"):
        facts.append(reason)
    if disturbance := outcome.get("disturbed"):
        facts.append(f"DISTURBED ({disturbance})")
    rate = outcome.get("samples_per_second")
    if rate and isinstance(task, RunTask | ScriptTask | TrialTask):
        facts.append(f"{figure(rate)} samples/s")
    if isinstance(task, ScriptTask) and status == "ok":
        facts.append("not of equal work")
    if note := outcome.get("samples_note"):
        facts.append(note)
    if (accuracy := outcome.get("accuracy")) is not None:
        facts.append(f"{accuracy:.1%} accuracy")
    if perplexity := outcome.get("perplexity"):
        facts.append(f"perplexity {figure(perplexity)}")
    if (bleu := outcome.get("bleu")) is not None:
        facts.append(f"BLEU {bleu:.1f}")
    return ", ".join(facts)


def _counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def _period(times: list[float]) -> str:
    first = time.strftime("%Y-%m-%d %H:%M", time.localtime(min(times)))
    last = time.strftime("%Y-%m-%d %H:%M", time.localtime(max(times)))
    return first if first == last else f"{first} to {last}"
