"""The commands. Each reads its arguments, calls the workflow or the analysis, and prints.

A command's docstring is its help text, and it returns its exit status. Each one imports what it
needs when it runs, so that the light ones start quickly.
"""

import json
import shutil
import subprocess
import sys
import tempfile
import textwrap
from argparse import Namespace
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ddlbench.app import signals
from ddlbench.core import documents, paths, spelling
from ddlbench.core import folder as folders
from ddlbench.core.errors import InputError
from ddlbench.core.resources import SHIPPED

if TYPE_CHECKING:
    from ddlbench.study.parameters import Study


def run(arguments: Namespace) -> int:
    """run a study's notebooks and write its report; only what is missing or failed is run"""
    return _run_study(_study(arguments), arguments)


def tune(arguments: Namespace) -> int:
    """search for the best configuration within a budget, and write the study's report"""
    from ddlbench.study.parameters import Study

    study = Study.load(arguments.study, **_changes(arguments) | {"autotune": True})
    return _run_study(study, arguments)


def _run_study(study: "Study", arguments: Namespace) -> int:
    from ddlbench.app import workflow
    from ddlbench.launch.queue import Queue

    folder = workflow.run_notebooks(study, arguments.out, arguments.detach)
    page = documents.report_place(folder)
    if Queue(folder).is_detached:
        print(f"Follow it with `ddlbench status`. The last job writes {page}")
        return 0

    from ddlbench.analysis import verification
    from ddlbench.analysis.sections import Analysis
    from ddlbench.app.status import failed_replacements

    analysis = Analysis(folder)
    print()
    _print_section(_wrapped(analysis.search()))
    _print_section(analysis.figures())
    _print_section(_wrapped(analysis.findings(with_answer=False)))
    _print_section(analysis.problems())
    runs = analysis.stored_runs
    unavailable = {
        run.config.implementation: run.reason for run in runs if run.status == "unavailable"
    }
    measured = {run.config.implementation for run in runs if run.status == "ok"}
    for name, reason in unavailable.items():
        subject = f"a configuration of {name}" if name in measured else name
        _warn(f"{subject} is unavailable and was NOT measured: {reason}")
    incorrect = any(run.verified is False for run in runs)
    unfinished = failed_replacements(folder)
    for warning in [*verification.warnings(runs), *unfinished]:
        _warn(warning)
    _print_section(["ANSWER", *_wrapped(analysis.answer_in_words())])
    print(f"Report: {page}")
    statuses = {run.status for run in runs}
    has_succeeded = "ok" in statuses and not statuses & {"failed", "timeout", "cancelled"}
    return 0 if has_succeeded and not incorrect and not unfinished else 1


def plan(arguments: Namespace) -> int:
    """show a study's runs, jobs, scripts and cost; submit nothing"""
    from ddlbench.advisor.launches import Forecast
    from ddlbench.analysis.labels import counted
    from ddlbench.app import overview, workflow
    from ddlbench.launch import execution, launchers

    study = _study(arguments)
    folder = paths.absolute(arguments.out) if arguments.out else None
    if folder:
        folders.plan(folder)  # This reports a folder that holds no study.
    plan = workflow.plan_study(study, earlier=folder)
    if study.autotune:
        _print_section(overview.datasets(plan))
        _print_section(overview.runs(plan))
        print("Nothing is submitted.")
        return 0
    tasks = plan.to_do(folder)
    jobs = execution.jobs_of(plan, tasks, folder)
    _print_section(overview.datasets(plan))
    _print_section(overview.runs(plan))
    forecast = overview.forecast(jobs, Forecast(tasks, folder).steps)
    _print_section([*overview.jobs(jobs, study), *forecast])
    for job in jobs if arguments.all_scripts else overview.typical_jobs(jobs):
        _print_section([f"--- DIR/jobs/{job.name}.sbatch", launchers.job_script(job, Path("DIR"))])
    unsupported = sum(task.config.id in plan.unsupported for task in plan.runs)
    runs = f"{counted(len(plan.runs), 'run')} ({unsupported:,} unsupported)"
    print(f"{runs} in {counted(len(jobs), 'job')}; none submitted.")
    try:
        plan.site.check_account()
    except InputError as error:
        _warn(f"`run` will refuse this study: {error}")
    return 0


def advise(arguments: Namespace) -> int:
    """predict what fits and how fast it is, from a short profile or from a GPU's data sheet"""
    from ddlbench.app import advising

    changes = _changes(arguments) if arguments.set else {}
    return advising.advise(arguments, changes, lambda parts: _print_section(_wrapped(parts)))


def results(arguments: Namespace) -> int:
    """print one row for each run"""
    from ddlbench.analysis.results import rows, to_csv

    table = rows(*map(paths.absolute, arguments.folders), earlier=arguments.all)
    if arguments.format == "csv":
        print(to_csv(table), end="")
    else:
        print(json.dumps(table, indent=1))
    return 0


def report(arguments: Namespace) -> int:
    """rebuild the report from one or more study folders"""
    from ddlbench.app import workflow

    page = workflow.report(
        arguments.folders, arguments.out, arguments.public, arguments.notebook, arguments.export
    )
    print(f"Report: {page.resolve()}")
    return 0


def compare(arguments: Namespace) -> int:
    """judge a study against an earlier run of it; exit with 0 only if every configuration passes"""
    from ddlbench.analysis.compare import compare, text

    comparison = compare(
        paths.absolute(arguments.old),
        paths.absolute(arguments.new),
        _share("--threshold", arguments.threshold),
        _share("--quality-threshold", arguments.quality_threshold),
    )
    print(*text.lines(comparison), sep="\n")
    return 0 if set(comparison.verdicts) == {"pass"} else 1


def _share(flag: str, typed: str) -> float:
    try:
        share = spelling.decimal(typed)
    except ValueError as error:
        raise InputError(f"{flag}: {error}") from None
    if not 0 <= share < 1:
        raise InputError(f"{flag} {typed} is not a share; write 5% or 0.05")
    return share


def verify(arguments: Namespace) -> int:
    """check each implementation's updates against serial training, or its outputs in inference"""
    from ddlbench.analysis.verification import verification_table
    from ddlbench.app import workflow

    study = _study(arguments)
    with _check_folder("verify", arguments.out) as folder:
        verdicts = workflow.verify(study, folder.path)
        print(f"\n{verification_table(verdicts)}")
        folder.has_failures = any(
            verdict["verified"] is False or verdict.get("differs") or verdict.get("is_incomplete")
            for verdict in verdicts
        )
    has_passes = any(verdict["verified"] for verdict in verdicts)
    return 0 if has_passes and not folder.has_failures else 1


def doctor(arguments: Namespace) -> int:
    """check a site with a tiny job: software, devices, folders and the link between nodes"""
    from ddlbench.analysis.tables import Table
    from ddlbench.app import workflow
    from ddlbench.app.apart import apart
    from ddlbench.launch.doctor import plan_for

    plan = apart(lambda: plan_for(arguments.site, arguments.data_dir))
    with _check_folder("doctor", None, parent=arguments.out or ".") as folder:
        checks = workflow.examine_site(plan, folder.path)
        rows = []
        for check in checks:
            failure = "warning" if check.is_optional else "FAILED"
            result = "ok" if check.is_ok else failure
            rows.append({"check": check.subject, "result": result, "found": check.finding})
        print(f"\n{Table(rows)}\n")
        for check in checks:
            if not check.is_ok:
                print(f"To fix {check.subject}: {check.fix}.")
        folder.has_failures = any(not check.is_ok and not check.is_optional for check in checks)
    return 1 if folder.has_failures else 0


def summary(arguments: Namespace) -> int:
    """show a model's layers, shapes, parameters, FLOPs and activation bytes"""
    from ddlbench.app import model_summary

    print(*model_summary.of_one(arguments.model, arguments.dataset, _changes(arguments)), sep="\n")
    return 0


def support(arguments: Namespace) -> int:
    """show what each installed implementation can do, as a Markdown table"""
    from ddlbench.app.support import implementations_table

    print(implementations_table().to_markdown(), end="")
    return 0


def keys(arguments: Namespace) -> int:
    """show every study key, including those of plug-ins, as Markdown tables"""
    from ddlbench.app.support import keys_in_markdown

    print(keys_in_markdown(), end="")
    return 0


def build_horovod(arguments: Namespace) -> int:
    """compile Horovod from its source release, and install it for this Python"""
    command = [sys.executable, str(SHIPPED / "environments" / "build_horovod.py")]
    if arguments.nccl:
        command.append("--nccl")
    if arguments.mpi:
        command.append("--mpi")
    return subprocess.call(command)


def _study(arguments: Namespace) -> "Study":
    """The study that STUDY names, with the changes of --set."""
    from ddlbench.study.parameters import Study

    return Study.load(arguments.study, **_changes(arguments))


def _changes(arguments: Namespace) -> dict[str, object]:
    """The keys that --set gives."""
    from ddlbench.study import files
    from ddlbench.study.parameters import Study

    changes = {}
    for assignment in arguments.set:
        key, equals_sign, text = assignment.partition("=")
        if not equals_sign:
            raise InputError(f'--set takes KEY=VALUE, not "{assignment}"')
        with files.naming(f"--set {key}"):
            value = files.parse(text) if text.startswith(("[", "{")) else text
            changes.update(Study.by_key({key: value}))
    return changes


@dataclass
class _CheckFolder:
    path: str
    has_failures: bool = False


@contextmanager
def _check_folder(command: str, named: str | None, parent: str = ".") -> Iterator[_CheckFolder]:
    """A folder for the records of a check. Unless the user named it, it is kept only on failure.

    It is also kept for jobs that are still in the queue. It is not under /tmp, because the compute
    nodes have to see it.
    """
    from ddlbench.launch.queue import Queue

    parent_folder = paths.storable(parent)
    if not parent_folder.is_dir():
        raise InputError(f"{parent_folder} is not a folder")
    folder = _CheckFolder(named or tempfile.mkdtemp("", f"ddlbench-{command}-", parent_folder))
    try:
        yield folder
    finally:
        if folder.has_failures:
            print(f"The records and logs are in {folder.path}")
        elif not named:
            path = Path(folder.path)
            if folders.is_study(path) and Queue(path).jobs:
                signals.say(f"{path} is kept for its jobs. Delete it when they have ended.")
            else:
                shutil.rmtree(path, ignore_errors=True)


def _print_section(parts: Iterable[object]) -> None:
    if lines := list(parts):
        print(*lines, sep="\n", end="\n\n")


def _wrapped(parts: Iterable[object]) -> list[object]:
    """On a terminal, sentences are broken between words. In a log, each stays on one line."""
    from ddlbench.analysis.tables import Text

    if not sys.stdout.isatty():
        return list(parts)
    width = min(shutil.get_terminal_size().columns, 100)
    return [
        textwrap.fill(part.text, width, subsequent_indent="  ", break_on_hyphens=False)
        if isinstance(part, Text)
        else part
        for part in parts
    ]


def _warn(message: str) -> None:
    sys.stdout.flush()  # If both streams go to one log, this keeps them in order.
    print(f"WARNING: {message}", file=sys.stderr)
