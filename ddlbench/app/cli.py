"""The command line: its arguments and its exit statuses. commands.py has what each command does."""

import argparse
import gc
import io
import os
import sys
from collections.abc import Callable
from pathlib import Path

from ddlbench.app import commands, exporting, job_commands, proposing, signals
from ddlbench.app.kernel import GARBAGE_THRESHOLD, SLOW_OPTIONAL_IMPORT
from ddlbench.core import paths
from ddlbench.core.errors import InputError, Terminated, Trouble, shortened
from ddlbench.core.version import __version__

#: These write no name into a file, so they work on a folder whose name is not UTF-8.
_TAKE_ANY_NAME = (job_commands.status, job_commands.cancel, commands.results, commands.compare)


def main(argv: list[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    _set_up_process()
    try:
        if arguments.command not in _TAKE_ANY_NAME:
            for word in sys.argv[1:] if argv is None else argv:
                paths.check_is_utf8(word)
        return arguments.command(arguments)
    except InputError as error:
        print(f"ddlbench: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("\nddlbench: interrupted; run the same command to continue", file=sys.stderr)
        return 130
    except Terminated:
        signals.say("ddlbench: terminated; run the same command to continue")
        return 143
    except BrokenPipeError:  # The output was piped to a program such as head, which has exited.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (Trouble, OSError) as error:
        print(f"ddlbench: {shortened(str(error))}", file=sys.stderr)
        return 1
    except MemoryError:
        print("ddlbench: out of memory; see `ulimit -v`. Submitted jobs go on", file=sys.stderr)
        return 1
    finally:
        gc.freeze()  # Otherwise Python spends up to a second on garbage collection as it exits.


def _set_up_process() -> None:
    signals.raise_when_terminated()
    if isinstance(sys.stdout, io.TextIOWrapper):
        # The locale of a job may lack some of the letters in a user's names.
        sys.stdout.reconfigure(errors="backslashreplace")
    # These two make imports faster, as they do in the kernel.
    gc.set_threshold(GARBAGE_THRESHOLD)
    sys.modules.setdefault(SLOW_OPTIONAL_IMPORT, None)  # type: ignore[arg-type]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="ddlbench",
        description="Compare ways of parallelising deep learning, on equal work.",
        epilog="Exit status: 0 done; 1 a run failed or a check did not hold; 2 bad input.",
    )
    parser.add_argument("--version", action="version", version=f"ddlbench {__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(function: Callable[[argparse.Namespace], int]) -> argparse.ArgumentParser:
        """The command gets its name and its help from the function."""
        name = function.__name__.replace("_", "-")
        command = subparsers.add_parser(name, help=function.__doc__, description=function.__doc__)
        command.set_defaults(command=function)
        return command

    for run in (add(commands.run), add(commands.tune)):
        _add_study(run)
        run.add_argument("--out", required=True, metavar="DIR", help="the study folder")
        run.add_argument("--detach", action="store_true", help="submit the jobs, and return")

    plan = add(commands.plan)
    _add_study(plan)
    plan.add_argument("--all-scripts", action="store_true", help="show the script of every job")
    plan.add_argument(
        "--out", type=Path, metavar="DIR", help="show only what this folder lacks, and its cost"
    )

    advise = add(commands.advise)
    _add_study(advise)
    advise.usage = "%(prog)s (STUDY --hardware NAME | STUDY --out DIR | DIR) [options]"
    advise.add_argument("--hardware", metavar="NAME", help="such as a100-40gb, or a file")
    advise.add_argument("--out", metavar="DIR", help="the study folder, for the profile")
    advise.add_argument("--workers", metavar="N", help="instead of the study's, as in 64,256")
    advise.add_argument("--bandwidth", metavar="RATE", help="between nodes, as in 25Gbit")
    advise.add_argument("--scaling", metavar="KIND", help="strong or weak (default: the study's)")
    advise.add_argument(
        "--links",
        action="extend",
        nargs="+",
        default=[],
        metavar="FILE",
        help="measured links: the output of nccl-tests, or a study folder of collectives",
    )
    advise.add_argument("--format", choices=["text", "json"], default="text")

    add(job_commands.status).add_argument("folder", metavar="DIR", type=Path)
    add(job_commands.cancel).add_argument("folder", metavar="DIR", type=Path)
    add(job_commands.finish).add_argument("folder", metavar="DIR", type=Path)

    results = add(commands.results)
    results.add_argument("folders", metavar="DIR", type=Path, nargs="+")
    results.add_argument("--format", choices=["csv", "json"], default="csv")
    results.add_argument("--all", action="store_true", help="include earlier versions' runs")

    report = add(commands.report)
    report.add_argument("folders", metavar="DIR", type=Path, nargs="+")
    report.add_argument("--out", type=Path, metavar="FILE", help="default: DIR/report.html")
    report.add_argument("--public", action="store_true", help="leave out accounts, hosts, paths")
    report.add_argument("--notebook", type=Path, metavar="FILE", help="your copy of 4_analysis")
    report.add_argument("--export", type=Path, metavar="DIR", help="also save SVG, PNG, CSV and MD")

    proposing.add_arguments(add(proposing.proposal))

    compare = add(commands.compare)
    compare.add_argument("old", metavar="OLD", type=Path, help="the earlier study folder")
    compare.add_argument("new", metavar="NEW", type=Path, help="the same study, run again")
    compare.add_argument("--threshold", default="5%", help="the slowdown to accept (default: 5%%)")
    compare.add_argument(
        "--quality-threshold", default="2%", help="the share of a score to lose (default: 2%%)"
    )

    exporting.add_arguments(add(exporting.export))

    verify = add(commands.verify)
    _add_study(verify)
    verify.add_argument("--out", metavar="DIR", help="keep the records in this folder")

    summary = add(commands.summary)
    summary.add_argument("model", metavar="MODEL", help="a name, or file.py:factory")
    summary.add_argument("--dataset", help="for the input's shape (default: cifar10, or tokens)")
    _add_set(summary, "columns, objective or sequence_length")

    add(commands.support)
    add(commands.keys)

    doctor = add(commands.doctor)
    doctor.add_argument("--site", default="local", help="as in a study (default: local)")
    doctor.add_argument("--data-dir", metavar="DIR", help="default: the site's")
    doctor.add_argument("--out", metavar="DIR", help="where your studies will be (default: here)")

    horovod = add(commands.build_horovod)
    horovod.add_argument("--nccl", action="store_true", help="for GPUs; needs CUDA and NCCL")
    horovod.add_argument("--mpi", action="store_true", help="for backend: mpi; needs mpicxx")
    return parser


def _add_study(command: argparse.ArgumentParser) -> None:
    command.add_argument("study", metavar="STUDY", help="a file, or the name of a shipped study")
    _add_set(command, "change a key")


def _add_set(command: argparse.ArgumentParser, help: str) -> None:
    command.add_argument(
        "--set", action="extend", nargs="+", default=[], metavar="KEY=VALUE", help=help
    )
