"""The order in which things happen. The commands, the notebooks and Python all come here.

`run_notebooks` executes the four notebooks. The first calls `prepare`, which plans the study and
saves the plan. The third calls `benchmark`, which launches the tasks and follows them. The last
reads the records, and its outputs become the report.

Planning loads torch, so it is done `apart`, and the process that follows the jobs stays small.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ddlbench.analysis import results
from ddlbench.app import reporting, signals
from ddlbench.app.apart import apart
from ddlbench.app.kernel import shipped_notebook, start_kernel
from ddlbench.app.progress import Progress
from ddlbench.core import folder as folders
from ddlbench.core import records, verdicts
from ddlbench.core.data import LayerSummary
from ddlbench.core.errors import InputError, one_line
from ddlbench.core.lock import give_up_lease, locked
from ddlbench.core.options import TRAINING
from ddlbench.core.outcomes import Verdict
from ddlbench.core.tasks import ProfileTask, RunTask, Task, VerifyTask
from ddlbench.launch import doctor, execution, finishing, launchers
from ddlbench.launch.queue import Queue
from ddlbench.study import expansion, files, reuse, search_space, sites, stored
from ddlbench.study.parameters import Study
from ddlbench.study.plan import Plan, Purpose, make_plan
from ddlbench.study.search_space import SearchPlan
from ddlbench.study.sites import Site

if TYPE_CHECKING:
    import pandas as pd

    from ddlbench.workloads.inspected import Inspection

_NOTEBOOKS = ("1_prepare", "2_models", "3_benchmark", "4_analysis")


def run(study: Study | str | Path, out: str | Path, /, **changes: Any) -> "pd.DataFrame":
    """Run a study, leave its report in the folder `out`, and return its results.

    `study` is a `Study`, a study file or the name of a shipped study, and `changes` replace its
    keys. Only what is missing or failed is run. With `detach=True`, this returns as soon as the
    jobs are submitted.
    """
    detach = changes.pop("detach", False)
    if isinstance(study, Study):
        study = Study(**study.given() | Study.by_key(changes))
    else:
        study = Study.load(study, **changes)
    return results.load_results(run_notebooks(study, out, detach))


def run_notebooks(study: Study, out: str | Path, detach: bool = False) -> Path:
    """Execute the four notebooks for this study, and return its folder."""
    expansion.combinations(study)  # This refuses too large a study before anything is started.
    if study.autotune:
        search_space.check(study)
    if detach:
        execution.check_can_detach(sites.read(study.site))
    folders.check_notebooks_are_replaceable(out, _NOTEBOOKS)
    additions = folders.additions(out)
    folder = folders.claim(out)
    # Parameters that have either of these keys are a whole study; see notebook.choose_study.
    named = "models" if study.autotune else "implementations"
    study = Study(**{named: getattr(study, named), **study.given()})
    parameters = {**study.given(), "out": str(folder)}
    with locked(folder, "run"):
        if not detach and _is_up_to_date(study, folder):
            return folder
        with start_kernel() as kernel:
            with additions.removed_on_bad_input():
                kernel.execute(shipped_notebook("1_prepare"), parameters, folder)
            kernel.execute(shipped_notebook("2_models"), parameters, folder)
            try:
                parameters["detach"] = detach
                with signals.leaving_jobs(folder), signals.telling_shutdown_from_interrupt():
                    kernel.execute(shipped_notebook("3_benchmark"), parameters, folder)
            except KeyboardInterrupt:
                Queue(folder).interrupt()
                raise
            finally:
                # A kernel that was killed could not say that it no longer drives the study.
                give_up_lease(folder)
            if not Queue(folder).is_detached:
                page = folder / "report.html"
                reporting.Report(studies=[folder], out=page, renews_study=True).write(kernel)
    return folder


def plan_study(
    study: Study,
    folder: Path | None = None,
    purpose: Purpose = Purpose.BENCHMARK,
    earlier: Path | None = None,
) -> Plan:
    """With a study folder, data is downloaded and prepared in it. Without, nothing is written.

    `earlier` is a study folder that is only read, so that its runs are recognised.
    """
    expansion.combinations(study)  # This refuses too large a study before torch is loaded.
    site = _site_of(study)
    if folder:
        site.check_account()
    if study.autotune and purpose is Purpose.BENCHMARK:
        return search_space.make_search_plan(study, site, folder, earlier)
    is_in_service = launchers.node_states(site) if study.each_node else {}
    nodes = [name for name, is_up in is_in_service.items() if is_up]
    if is_in_service and not nodes:
        raise InputError("each_node: no node of the partition is in service")
    plan = make_plan(study, site, folder, purpose, nodes, earlier)
    if left_out := [name for name, is_up in is_in_service.items() if not is_up]:
        plan.notes.append(f"Not in service, and therefore left out: {', '.join(left_out)}.")
    return plan


def _plan_apart(study: Study, folder: Path, purpose: Purpose, summarise: bool = False) -> Plan:
    """A plan without the inspected models, which are torch's objects."""

    def work() -> Plan:
        plan = plan_study(study, folder, purpose)
        if summarise:
            plan.summaries = {key: _summary(it) for key, it in plan.inspections.items()}
        return replace(plan, inspections={})

    return apart(work)


def _summary(inspection: "Inspection | str") -> list[LayerSummary] | str:
    if isinstance(inspection, str):
        return inspection
    try:
        return inspection.summary()
    except Exception as error:  # This is a user's model. Its runs will report the fault.
        return f"No summary: {one_line(error)}"


def prepare(study: Study, out: str | Path, summarise: bool = False) -> Plan:
    """Check the study, fetch and prepare its data, and save the plan. Nothing is submitted.

    With `summarise`, the plan also has the layers of each model.
    """
    folder = folders.claim(out)
    with locked(folder):
        plan = _plan_apart(study, folder, Purpose.BENCHMARK, summarise)
        plan.save(folder)
    return plan


def benchmark(plan: Plan, out: str | Path, detach: bool = False) -> None:
    """Submit the tasks that are missing or failed, and follow them unless told to detach."""
    folder = folders.claim(out)
    with locked(folder):
        for note in plan.notes:
            if note.startswith("WARNING"):
                print(note)
        if isinstance(plan, SearchPlan):
            _search(plan, folder, detach)
            return
        if plan.study.has_auto_repeats and not plan.to_do(folder):
            _add_round(plan, folder)
        if detach:
            progress = Progress(plan, folder)
            progress.announce()
            queued = execution.detach(plan, folder, progress.say)
            queued = queued or _detach_a_round(lambda: _add_round(plan, folder), folder)
            progress.say(f"{queued} jobs are in the queue.")
        else:
            first_checks = {task.path for task in plan.missing_checks(folder)}
            _execute(plan, folder)
            _check_again(plan, folder, first_checks)
            while added := _add_round(plan, folder):
                _execute(added, folder)


def _search(plan: SearchPlan, folder: Path, detach: bool) -> None:
    """Jobs that an earlier driver has left end first, because the next round depends on them."""
    from ddlbench.app.search.rounds import Search  # This imports pandas.

    nothing = replace(plan, tasks=[])
    if not detach:
        with signals.leaving_jobs(folder), signals.telling_shutdown_from_interrupt():
            execution.execute(nothing, folder)
    elif execution.detach(nothing, folder):
        print("The search's earlier jobs are still in the queue. It goes on after them.")
        return
    search = Search(plan, folder)
    search.resume()
    if not detach:
        while launches := search.next_round():
            _execute(launches, folder)
    elif queued := _detach_a_round(search.next_round, folder):
        print(f"{queued} jobs are in the queue.")


def _detach_a_round(next_round: Callable[[], Plan | None], folder: Path) -> int:
    """Return the number of jobs that are left in the queue. It is 0 only if the study is over.

    A round's jobs may all be refused, or end at once. The next round then follows here.
    """
    while launches := next_round():
        if queued := execution.detach(launches, folder):
            return queued
    return 0


def _add_round(plan: Plan, folder: Path) -> Plan | None:
    """Under `repeats: auto`, add the next runs to the plan, and return a plan of those alone."""
    if not plan.study.has_auto_repeats:
        return None
    from ddlbench.app import rounds  # This imports pandas.

    added = rounds.next_round(plan, folder)
    rounds.add(added, plan, folder)
    for line in added.news:
        print(line, flush=True)
    return replace(plan, tasks=added.tasks) if added.tasks else None


def finish(folder: Path) -> Path | None:
    """What a detached study's last job does. It returns the report's path, if it was the last."""
    page = None
    if finishing.is_ready_for_report(folder, print, lambda: _detach_next_round(folder)):
        page = report([folder])
    finishing.close_own_job(folder)
    return page


def _detach_next_round(folder: Path) -> bool:
    """Whether `repeats: auto` or a search has queued more, and another last job after that."""
    repeating = folders.planned_repeating(folder)
    if not (repeating.has_auto_repeats or repeating.is_autotuned):
        return False
    from ddlbench.app import rounds
    from ddlbench.app.search.rounds import Search

    study = Study(**files.parse(stored.planned_text(folder) or ""))
    if repeating.is_autotuned:
        plan = _plan_apart(study, folder, Purpose.BENCHMARK)
        assert isinstance(plan, SearchPlan)
        return _detach_a_round(Search(plan, folder).next_round, folder) > 0
    plan = rounds.plan_from_records(study, _site_of(study), folder)
    return _detach_a_round(lambda: _add_round(plan, folder), folder) > 0


def _check_again(plan: Plan, folder: Path, tried: set[str]) -> None:
    """A check that did not finish within its run gets processes of its own, once in each call."""
    statuses = {folders.outcome(folder / task.path)["status"] for task in plan.runs}
    checks: list[Task] = [task for task in plan.missing_checks(folder) if task.path not in tried]
    if checks and "cancelled" not in statuses:
        _execute(replace(plan, tasks=checks), folder)


def profile(study: Study, out: str | Path) -> None:
    """Save the plan, and run only the short profiles that advice needs and the folder lacks."""
    if TRAINING not in study.phase:
        raise InputError("only training is predicted, and this study has none")
    additions = folders.additions(out)
    folder = folders.claim(out)
    with locked(folder):
        with additions.removed_on_bad_input():
            plan = _plan_apart(study, folder, Purpose.ADVISE)
        queue = Queue(folder)
        queue.refresh()
        instead = f"use `ddlbench advise {out}`, or another --out"
        profile_paths = {path for path in queue.task_paths if _is_of(ProfileTask.subfolder, path)}
        if queue.is_detached or queue.task_paths != profile_paths:
            raise InputError(f"{out} has jobs in the queue; {instead}")
        dropped = set(folders.plan(folder)["tasks"]) - {task.path for task in plan.tasks}
        dropped_runs = [path for path in dropped if _is_of(RunTask.subfolder, path)]
        if any(records.is_finished(folder / path) for path in dropped_runs):
            raise InputError(f"{out} has results that this study would put aside; {instead}")
        plan.save(folder)
        if plan.to_do(folder):
            _execute(plan, folder)


def verify(study: Study, out: str | Path) -> list[Verdict]:
    """Verify each implementation afresh, on the study's own models and data."""
    additions = folders.additions(out)
    folder = folders.claim(out)
    if any(_is_of(RunTask.subfolder, path) for path in folders.plan(folder)["tasks"]):
        raise InputError(f"{out} holds a study; give verify a folder of its own")
    with locked(folder):
        with additions.removed_on_bad_input():
            plan = _plan_apart(study, folder, Purpose.VERIFY)
        checks = [task for task in plan.tasks if isinstance(task, VerifyTask)]
        for task in checks:
            records.forget(folder / task.path)
        plan.save(folder)
        _execute(plan, folder)
    return [_verdict_of(task, folder) for task in checks]


def _verdict_of(check: VerifyTask, folder: Path) -> Verdict:
    outcome = folders.outcome(folder / check.path)
    if outcome["status"] in ("unsupported", "unavailable"):
        return verdicts.blank(check, outcome) | {"reason": outcome["reason"]}
    verdict = verdicts.read(folder, check, outcome)
    return verdict or verdicts.incomplete(check, outcome, outcome.get("reason"))


def examine_site(plan: Plan, out: str | Path) -> list[doctor.Check]:
    """Run the doctor's plan, and return what it found."""
    folder = folders.claim(out)
    plan.save(folder)
    _execute(plan, folder, can_take_over=False)  # Each examination has a new folder.
    return doctor.checks(plan, folder)


def report(
    studies: Sequence[Path],
    out: Path | None = None,
    public: bool = False,
    notebook: Path | None = None,
    export: Path | None = None,
) -> Path:
    """Rebuild the report from the records, and return its path.

    `notebook` is a user's copy of the analysis notebook. `export` is a folder for the charts and
    tables as separate files.
    """
    asked_for = reporting.checked(studies, out, public, notebook, export)
    with start_kernel() as kernel:
        return asked_for.write(kernel)


def _execute(plan: Plan, folder: Path, can_take_over: bool = True) -> None:
    progress = Progress(plan, folder)
    progress.announce()
    with signals.leaving_jobs(folder, can_take_over), signals.telling_shutdown_from_interrupt():
        execution.execute(plan, folder, progress.update, progress.say)


def _is_up_to_date(study: Study, folder: Path) -> bool:
    """Whether running the notebooks again would change nothing. If so, this says what is reused."""
    if study.autotune or not reuse.has_current_report(study, folder) or Queue(folder).jobs:
        return False
    plan = apart(lambda: reuse.stored_plan(study, _site_of(study), folder))
    if plan is None or plan.to_do(folder):
        return False
    if study.has_auto_repeats:
        from ddlbench.app import rounds

        if rounds.next_round(plan, folder).tasks:
            return False
    Progress(plan, folder).announce()
    return True


def _site_of(study: Study) -> Site:
    may_use_gpus = study.device != ["cpu"]
    return launchers.describe_site(study.site, count_gpus=may_use_gpus)


def _is_of(subfolder: str, path: str) -> bool:
    return path.startswith(f"{subfolder}/")
