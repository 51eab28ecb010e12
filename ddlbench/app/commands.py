"""What each command does. Each imports what it needs as it runs, so the light ones start fast."""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ddlbench.core.errors import InputError
from ddlbench.core.resources import SHIPPED

if TYPE_CHECKING:
    from ddlbench.study.parameters import Study


def _study(arguments: argparse.Namespace) -> "Study":
    from ddlbench.study import files
    from ddlbench.study.parameters import Study

    changes: dict[str, Any] = {}
    for change in arguments.set:
        key, equals, value = change.partition("=")
        if not equals:
            raise InputError(f'--set takes KEY=VALUE, not "{change}"')
        with files.naming(f"--set {key}"):
            changes |= Study.by_key(
                {key: files.parse(value) if value.startswith(("[", "{")) else value}
            )
    return Study.load(arguments.study, **changes)


def _print(parts: list[Any]) -> None:
    print(*parts, sep="\n", end="\n\n")


def run(arguments: argparse.Namespace) -> int:
    """run a study's notebooks and write its report; only what is missing or failed is run"""
    from ddlbench.analysis.sections import Analysis
    from ddlbench.app.driver import run_notebooks
    from ddlbench.launch.queue import Queue

    folder = run_notebooks(_study(arguments), arguments.out, detach=arguments.detach)
    if Queue(folder).is_detached:
        print(f"Follow it with `ddlbench status`. The last job writes {folder / 'report.html'}")
        return 0
    analysis = Analysis(folder)
    print()
    for section in filter(None, (analysis.figures(), analysis.findings(), analysis.problems())):
        _print(section)
    runs = analysis.runs
    unavailable = {r["implementation"]: r["reason"] for r in runs if r["status"] == "unavailable"}
    for name, reason in unavailable.items():
        print(f"WARNING: {name} is unavailable and was NOT measured: {reason}", file=sys.stderr)
    if wrong := sorted({run["implementation"] for run in runs if run["verified"] is False}):
        print(f"WARNING: {', '.join(wrong)} failed verification; see the report", file=sys.stderr)
    print(f"Report: {folder / 'report.html'}")
    statuses = {run["status"] for run in runs}
    return int(bool(wrong or statuses & {"failed", "timeout", "cancelled"} or "ok" not in statuses))


def plan(arguments: argparse.Namespace) -> None:
    """show a study's runs, jobs, scripts and cost; submit nothing"""
    study = _study(arguments)
    from ddlbench.study.expansion import combinations

    combinations(study)  # too large a study is refused before torch is loaded
    from ddlbench.advisor.launches import Forecast
    from ddlbench.app import overview
    from ddlbench.app.workflow import plan_study
    from ddlbench.core import folder as folders
    from ddlbench.launch.execution import jobs_of
    from ddlbench.launch.launchers import job_script

    planned = plan_study(study)
    folder = arguments.out and arguments.out.expanduser().resolve()
    if folder:
        folders.plan(folder)
    specs = planned.to_do(folder)
    jobs = jobs_of(planned, specs, folder)
    _print(overview.datasets(planned))
    _print(overview.runs(planned))
    _print(overview.jobs(jobs) + overview.forecast(jobs, Forecast(specs, folder).steps))
    shapes = set()
    for job in jobs:
        spec, own = job.tasks[0], job.tasks[0].config.implementation
        shape = job.resources, (own if own in planned.site.environments else None)
        if arguments.all_scripts or not (shape in shapes or spec.kind == "profile"):
            shapes.add(shape)
            _print([f"--- DIR/jobs/{job.name}.sbatch", job_script(job, Path("DIR"))])
    runs = planned.runs
    unsupported = sum(spec.config.id in planned.unsupported for spec in runs)
    print(
        f"{len(runs):,} runs ({unsupported:,} unsupported) in {len(jobs):,} jobs; none submitted."
    )


def advise(arguments: argparse.Namespace) -> int:
    """predict rates, memory and cost from a short profile, and rank the ways to parallelise"""
    from ddlbench.analysis import advice, results

    question = advice.question(arguments.workers, arguments.bandwidth, arguments.scaling)
    folder = Path(arguments.out or arguments.study).expanduser()
    if arguments.out:
        from ddlbench.notebook import profile

        profile(_study(arguments), folder)
    elif arguments.set or not (folder / "plan.json").exists():
        raise InputError(
            "--set changes a study, so it needs --out DIR"
            if arguments.set
            else f"{arguments.study} is not a study folder; for a study, add --out DIR"
        )
    entries = advice.rankings(results.stored_runs(folder), question)
    if not entries:
        raise InputError("only training is predicted, and this study has none")
    for entry in entries:
        if entry.reason:
            print(f"No prediction for {entry.title}: {entry.reason}.", file=sys.stderr)
        else:
            _print(entry.section())
    return 0 if any(entry.has_choices for entry in entries) else 1


def status(arguments: argparse.Namespace) -> None:
    """show how far a study has come"""
    from ddlbench.analysis import outcomes
    from ddlbench.launch.queue import Queue

    queue = Queue(arguments.folder.expanduser().resolve())
    queue.refresh()
    runs = outcomes.brief(queue.folder)
    print(outcomes.tally(runs))
    if queue.trouble:
        print(f"Slurm does not answer: {queue.trouble}", file=sys.stderr)
    for table in (outcomes.jobs(queue.jobs), outcomes.problems([r for r in runs if "model" in r])):
        if table.rows:
            print(f"\n{table}")


def cancel(arguments: argparse.Namespace) -> None:
    """stop a study's jobs; finished runs are kept"""
    from ddlbench.launch.queue import Queue

    count = Queue(arguments.folder.expanduser().resolve()).cancel("cancelled by ddlbench cancel")
    print(f"Cancelled {count:,} runs.")


def results(arguments: argparse.Namespace) -> None:
    """print one row for each run"""
    from ddlbench.analysis.results import rows, to_csv

    table = rows(*arguments.folders, earlier=arguments.all)
    sys.stdout.write(
        to_csv(table) if arguments.format == "csv" else json.dumps(table, indent=1) + "\n"
    )


def report(arguments: argparse.Namespace) -> None:
    """rebuild the report from one or more study folders"""
    from ddlbench.app import driver

    options = {key: vars(arguments)[key] for key in ("out", "public", "notebook", "export")}
    print(f"Report: {driver.report(arguments.folders, **options).resolve()}")


def compare(arguments: argparse.Namespace) -> int:
    """judge a study against an earlier run of it; exits 0 only if every configuration passes"""
    from ddlbench.analysis.compare import compare
    from ddlbench.core import spelling

    try:
        threshold = spelling.decimal(arguments.threshold)
    except ValueError as error:
        raise InputError(f"--threshold: {error}") from None
    if not 0 <= threshold < 1:
        raise InputError(f"--threshold {arguments.threshold} is not a share; write 5% or 0.05")
    found = compare(arguments.old, arguments.new, threshold)
    _print([found.table])
    _print(
        ["Changed:", *found.changes]
        if found.changes
        else ["No change of software or hardware is recorded."]
    )
    if found.unmatched:
        print(f"{found.unmatched} configurations are only in the new study, and are not judged.")
    counts = ", ".join(f"{count} {name}" for name, count in Counter(found.verdicts).items())
    print(f"Tolerating a loss of {100 * threshold:g}%, with 95% intervals: {counts}.")
    return int(set(found.verdicts) != {"pass"})


def verify(arguments: argparse.Namespace) -> int:
    """check each implementation's weights, on the study's own models, against a serial oracle"""
    from ddlbench.analysis.sections import verdict_row
    from ddlbench.analysis.tables import Table
    from ddlbench.notebook import check

    study = _study(arguments)
    with _folder(arguments.out, "verify") as (out, keep):
        verdicts = check(study, out)
        print(f"\n{Table([verdict_row(verdict) for verdict in verdicts])}")
        if has_failed := any(verdict["verified"] is False for verdict in verdicts):
            keep()
    return int(has_failed or not any(verdict["verified"] for verdict in verdicts))


def doctor(arguments: argparse.Namespace) -> int:
    """check a site by a tiny job: software, devices, folders and the link between nodes"""
    from ddlbench.analysis.tables import Table
    from ddlbench.app.progress import Progress
    from ddlbench.core import folder as folders
    from ddlbench.launch import doctor, execution

    planned = doctor.plan_for(arguments.site, arguments.data_dir)
    with _folder(None, "doctor", within=arguments.out) as (out, keep):
        folder = folders.claim(out)
        planned.save(folder)
        execution.execute(planned, folder, Progress(planned, folder))
        checks = doctor.checks(planned, folder)
        words = ["ok" if c.is_ok else "warning" if c.is_optional else "FAILED" for c in checks]
        rows = zip(checks, words, strict=True)
        table = Table([{"check": c.subject, "result": w, "found": c.finding} for c, w in rows])
        print(f"\n{table}\n")
        for check in (check for check in checks if not check.is_ok):
            print(f"To fix {check.subject}: {check.fix}.")
        if "FAILED" in words:
            keep()
    return int("FAILED" in words)


@contextmanager
def _folder(
    named: str | None, command: str, within: str | None = None
) -> Iterator[tuple[str, Callable[[], None]]]:
    """A folder for a check's records, and a function that keeps it. One with a name is kept anyway.

    It is not in /tmp, since the compute nodes have to see it.
    """
    parent, is_kept = Path(within or ".").expanduser().resolve(), bool(named)
    if not parent.is_dir():
        raise InputError(f"{parent} is not a folder")
    out = named or tempfile.mkdtemp(prefix=f"ddlbench-{command}-", dir=parent)

    def keep() -> None:
        nonlocal is_kept
        is_kept = True
        print(f"The records and logs are in {out}")

    try:
        yield out, keep
    finally:
        if not is_kept:
            shutil.rmtree(out, ignore_errors=True)


def build_horovod(arguments: argparse.Namespace) -> int:
    """compile Horovod from its source release, and install it for this Python"""
    options = [f"--{name}" for name in ("nccl", "mpi") if vars(arguments)[name]]
    script = SHIPPED / "environments" / "build_horovod.py"
    return subprocess.call([sys.executable, script, *options])


def support(arguments: argparse.Namespace) -> None:
    """show what each installed implementation can do, as a Markdown table"""
    from ddlbench.app import overview

    print(overview.support().to_markdown(), end="")


def summary(arguments: argparse.Namespace) -> None:
    """show a model's layers, shapes, parameters, FLOPs and activation bytes"""
    from ddlbench.app import overview
    from ddlbench.app.overview import summarise
    from ddlbench.study.parameters import Study
    from ddlbench.workloads.catalog import LANGUAGE_MODELS

    (model,) = Study(models=[arguments.model]).models
    usual = "tokens" if model in LANGUAGE_MODELS else "cifar10"
    study = Study(models=[model], datasets=[arguments.dataset or usual])
    print(*overview.model(*summarise(study)), sep="\n")
