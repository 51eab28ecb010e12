"""The command `ddlbench export`. It follows the conventions of commands.py."""

import shlex
from argparse import ArgumentParser, Namespace
from pathlib import Path


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", type=Path, help="the study folder")
    parser.add_argument("--to", required=True, metavar="FOLDER", type=Path, help="a new folder")
    parser.add_argument(
        "--config",
        metavar="CONFIG_ID",
        help="its id or its implementation (default: the recommended configuration)",
    )


def export(arguments: Namespace) -> int:
    """write a configuration as a training script that does not need ddlbench"""
    from ddlbench.export import writing

    result = writing.export(arguments.folder, arguments.to, arguments.config)
    print(f"Exported {result.title}.")
    for warning in result.warnings:
        print(f"WARNING: {warning}")
    for difference in result.differences:
        print(f"Note: {difference}")
    print(f"To train: {result.submit} {shlex.quote(str(result.folder / 'job.sbatch'))}")
    return 0
