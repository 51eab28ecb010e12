"""The command line. Commands import what they need when they run, so the light ones start fast."""

import argparse
import json
import os
import shutil
import signal
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ddlbench import __version__
from ddlbench.errors import InputError, Trouble

if TYPE_CHECKING:
    from ddlbench.study.parameters import Study


def main(argv: list[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return arguments.command(arguments) or 0
    except InputError as error:
        print(f"ddlbench: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("\nddlbench: interrupted; the same command carries on from here", file=sys.stderr)
        return 130
    except BrokenPipeError:  # piped to head, say
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (Trouble, OSError) as error:
        print(f"ddlbench: {error}", file=sys.stderr)
        return 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="ddlbench",
        description="Compare ways of parallelising deep learning, on equal work.",
        epilog="Exit status: 0 done; 1 a run failed or a check did not hold; 2 bad input.",
    )
    parser.add_argument("--version", action="version", version=f"ddlbench {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(function: Any, takes: str = "") -> argparse.ArgumentParser:
        text = function.__doc__
        command = commands.add_parser(function.__name__, help=text, description=text)
        command.set_defaults(command=function)
        if takes == "study":
            command.add_argument("study", metavar="STUDY", help="a file, or a shipped study's name")
            command.add_argument(
                "--set",
                action="extend",
                nargs="+",
                default=[],
                metavar="KEY=VALUE",
                help="change a key",
            )
        elif takes:
            command.add_argument(
                takes, metavar="DIR", type=Path, nargs="+" if takes == "folders" else None
            )
        return command

    command = add(run, "study")
    command.add_argument("--out", required=True, metavar="DIR", help="the study folder")
    command.add_argument("--detach", action="store_true", help="submit everything, and return")
    add(plan, "study").add_argument(
        "--all-scripts", action="store_true", help="not only the first of each shape"
    )
    add(status, "folder")
    add(cancel, "folder")
    command = add(results, "folders")
    command.add_argument("--format", choices=["csv", "json"], default="csv")
    command.add_argument("--all", action="store_true", help="also runs that have left the study")
    command = add(report, "folders")
    command.add_argument("--out", type=Path, metavar="FILE")
    command.add_argument("--public", action="store_true", help="leave out accounts, hosts, paths")
    command.add_argument("--notebook", type=Path, metavar="FILE", help="your copy of 4_analysis")
    command.add_argument("--export", type=Path, metavar="DIR", help="also as SVG, PNG, CSV and MD")
    command = add(compare)
    command.add_argument("old", metavar="OLD", type=Path, help="the study folder from before")
    command.add_argument("new", metavar="NEW", type=Path, help="the same study, run again")
    command.add_argument("--threshold", default="5%", help="the loss to tolerate (default: 5%%)")
    add(verify, "study").add_argument("--out", metavar="DIR", help="keep the records here")
    command = add(summary)
    command.add_argument("model", metavar="MODEL", help="a name, or file.py:factory")
    command.add_argument("--dataset", help="for its shape (default: cifar10, or tokens)")
    add(support)
    command = add(doctor)
    command.add_argument("--site", default="local", help="as in a study (default: local)")
    command.add_argument("--data-dir", metavar="DIR", help="default: the site's")
    command.add_argument("--out", metavar="DIR", help="where studies will be (default: here)")
    return parser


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
    from ddlbench.driver import run_notebooks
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
    for name, reason in {
        r["implementation"]: r["reason"] for r in runs if r["status"] == "unavailable"
    }.items():
        print(f"WARNING: {name} is unavailable and was NOT measured: {reason}", file=sys.stderr)
    if wrong := sorted({run["implementation"] for run in runs if run["verified"] is False}):
        print(f"WARNING: {', '.join(wrong)} failed verification; see the report", file=sys.stderr)
    print(f"Report: {folder / 'report.html'}")
    statuses = {run["status"] for run in runs}
    return int(bool(wrong or statuses & {"failed", "timeout", "cancelled"} or "ok" not in statuses))


def plan(arguments: argparse.Namespace) -> None:
    """show a study's runs, jobs and scripts; submit nothing"""
    study = _study(arguments)
    from ddlbench.study.expansion import choices

    choices(study)  # too large a study is refused before torch is loaded
    from ddlbench.analysis import overview
    from ddlbench.launch.execution import jobs_of, to_do
    from ddlbench.launch.scripts import job_script
    from ddlbench.study.folder import worker_path
    from ddlbench.study.plan import make_plan

    planned = make_plan(study)
    jobs, worker = jobs_of(planned, to_do(planned, None)), worker_path()
    _print(overview.datasets(planned))
    _print(overview.runs(planned))
    _print(overview.jobs(jobs))
    shapes = set()
    for job in jobs:
        spec, own = job.specs[0], job.specs[0].config.implementation
        shape = job.shape, own in planned.site.environments and own
        if arguments.all_scripts or not (shape in shapes or spec.kind == "profile"):
            shapes.add(shape)
            _print([f"--- DIR/jobs/{job.name}.sbatch", job_script(job, Path("DIR"), worker)])
    runs = planned.of_kind("run")
    unsupported = sum(spec.config.id in planned.unsupported for spec in runs)
    print(
        f"{len(runs):,} runs ({unsupported:,} unsupported) in {len(jobs):,} jobs; none submitted."
    )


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
    from ddlbench import driver

    options = {key: vars(arguments)[key] for key in ("out", "public", "notebook", "export")}
    print(f"Report: {driver.report(arguments.folders, **options).resolve()}")


def compare(arguments: argparse.Namespace) -> int:
    """judge a study against an earlier run of it; exits 0 only if every configuration passes"""
    from ddlbench.analysis.compare import compare
    from ddlbench.study import spelling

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
    from ddlbench.launch.doctor import examine, plan_for
    from ddlbench.progress import Progress
    from ddlbench.study import folder as folders

    planned = plan_for(arguments.site, arguments.data_dir)
    with _folder(None, "doctor", within=arguments.out) as (out, keep):
        folder = folders.claim(out)
        checks = examine(planned, folder, Progress(planned, folder))
        words = ["ok" if c.is_ok else "warning" if c.is_optional else "FAILED" for c in checks]
        rows = zip(checks, words, strict=True)
        print(f"\n{Table([{'check': c.what, 'result': w, 'found': c.found} for c, w in rows])}\n")
        for check in (check for check in checks if not check.is_ok):
            print(f"To mend {check.what}: {check.mend}.")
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


def support(arguments: argparse.Namespace) -> None:
    """show what each installed implementation can do, as a Markdown table"""
    from ddlbench.analysis import overview

    print(overview.support().to_markdown(), end="")


def summary(arguments: argparse.Namespace) -> None:
    """show a model's layers, shapes, parameters, FLOPs and activation bytes"""
    from ddlbench.analysis import overview
    from ddlbench.study.parameters import Study
    from ddlbench.study.plan import summarise
    from ddlbench.workloads.catalog import LANGUAGE_MODELS

    (model,) = Study(models=[arguments.model]).models
    usual = "tokens" if model in LANGUAGE_MODELS else "cifar10"
    study = Study(models=[model], datasets=[arguments.dataset or usual])
    print(*overview.model(*summarise(study)), sep="\n")
