"""The command line: its arguments, and its exit statuses."""

import argparse
import gc
import io
import os
import signal
import sys
from pathlib import Path
from typing import Any

from ddlbench.app import commands
from ddlbench.core.errors import InputError, Trouble
from ddlbench.core.version import __version__


def main(argv: list[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a job's locale may lack a name's letters
        sys.stdout.reconfigure(errors="backslashreplace")
    gc.set_threshold(100_000)  # collecting during torch's imports finds nothing and costs a second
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
    finally:
        gc.freeze()  # and so does collecting at exit


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="ddlbench",
        description="Compare ways of parallelising deep learning, on equal work.",
        epilog="Exit status: 0 done; 1 a run failed or a check did not hold; 2 bad input.",
    )
    parser.add_argument("--version", action="version", version=f"ddlbench {__version__}")
    choices = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(function: Any, takes: str = "") -> argparse.ArgumentParser:
        text = function.__doc__
        command = choices.add_parser(
            function.__name__.replace("_", "-"), help=text, description=text
        )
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

    command = add(commands.run, "study")
    command.add_argument("--out", required=True, metavar="DIR", help="the study folder")
    command.add_argument("--detach", action="store_true", help="submit everything, and return")
    command = add(commands.plan, "study")
    command.add_argument("--all-scripts", action="store_true", help="not only one of each shape")
    command.add_argument(
        "--out", type=Path, metavar="DIR", help="leave out what it has done; predict from it"
    )
    command = add(commands.advise, "study")
    command.usage = "%(prog)s (STUDY --out DIR [--set KEY=VALUE ...] | DIR) [options]"
    command.add_argument("--out", metavar="DIR", help="the study folder; profiles if need be")
    command.add_argument("--workers", metavar="N", help="in place of the study's, as in 64,256")
    command.add_argument("--bandwidth", metavar="RATE", help="between nodes, as in 25Gbit")
    command.add_argument("--scaling", metavar="KIND", help="strong or weak; default: the study's")
    add(commands.status, "folder")
    add(commands.cancel, "folder")
    command = add(commands.results, "folders")
    command.add_argument("--format", choices=["csv", "json"], default="csv")
    command.add_argument("--all", action="store_true", help="also runs that have left the study")
    command = add(commands.report, "folders")
    command.add_argument("--out", type=Path, metavar="FILE")
    command.add_argument("--public", action="store_true", help="leave out accounts, hosts, paths")
    command.add_argument("--notebook", type=Path, metavar="FILE", help="your copy of 4_analysis")
    command.add_argument("--export", type=Path, metavar="DIR", help="also as SVG, PNG, CSV and MD")
    command = add(commands.compare)
    command.add_argument("old", metavar="OLD", type=Path, help="the study folder from before")
    command.add_argument("new", metavar="NEW", type=Path, help="the same study, run again")
    command.add_argument("--threshold", default="5%", help="the loss to tolerate (default: 5%%)")
    add(commands.verify, "study").add_argument("--out", metavar="DIR", help="keep the records here")
    command = add(commands.summary)
    command.add_argument("model", metavar="MODEL", help="a name, or file.py:factory")
    command.add_argument("--dataset", help="for its shape (default: cifar10, or tokens)")
    add(commands.support)
    command = add(commands.doctor)
    command.add_argument("--site", default="local", help="as in a study (default: local)")
    command.add_argument("--data-dir", metavar="DIR", help="default: the site's")
    command.add_argument("--out", metavar="DIR", help="where studies will be (default: here)")
    command = add(commands.build_horovod)
    command.add_argument("--nccl", action="store_true", help="for GPUs; needs CUDA and NCCL")
    command.add_argument("--mpi", action="store_true", help="for backend: mpi; needs mpicxx")
    return parser
