"""`ddlbench proposal`, and what its notebook calls. It follows the conventions of commands.py."""

import math
import os
import re
from argparse import ArgumentParser, Namespace
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ddlbench.core import documents, paths
from ddlbench.core import folder as folders
from ddlbench.core.config import Config
from ddlbench.core.errors import InputError, Trouble
from ddlbench.core.outcomes import Prices

if TYPE_CHECKING:
    from ddlbench.analysis.proposal.page import Proposal
    from ddlbench.analysis.proposal.sizes import Billing
    from ddlbench.analysis.results import StoredRun
    from ddlbench.study.sites import Site

_NOTEBOOK = "proposal"
#: The command's flags, which are also the notebook's parameters.
_PARAMETERS = ("epochs", "tokens", "steps", "threshold", "config", "workers", "bandwidth")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", type=Path)
    length = parser.add_mutually_exclusive_group(required=True)
    length.add_argument("--epochs", metavar="N", help="the length of the whole training")
    length.add_argument("--tokens", metavar="N", help="the same in tokens, as in 300B")
    length.add_argument("--steps", metavar="N", help="the same in steps")
    parser.add_argument("--threshold", help="the efficiency to keep (default: 75%%)")
    parser.add_argument("--config", metavar="CONFIG_ID", help="default: the recommended one")
    parser.add_argument("--workers", metavar="N", help="more sizes to predict, as in 64,256")
    parser.add_argument("--bandwidth", metavar="RATE", help="between their nodes, as in 25Gbit")


def proposal(arguments: Namespace) -> int:
    """write the scaling evidence and the cost of a whole training, for an allocation request"""
    from ddlbench.analysis import report
    from ddlbench.app.kernel import shipped_notebook, start_kernel

    folder = paths.storable(arguments.folder)
    asked = {name: getattr(arguments, name) for name in _PARAMETERS}
    made = proposal_for(folder, **asked)  # This refuses bad input before anything is written.
    if not os.access(folder, os.W_OK):
        raise InputError(f"{folder} cannot be written to; make the proposal from a copy of it")
    folders.check_notebooks_are_replaceable(folder, [_NOTEBOOK])
    with start_kernel() as kernel:
        executed = kernel.execute(
            shipped_notebook(_NOTEBOOK), {"out": str(folder), **asked}, folder
        )
        page = documents.save_report(folder / "proposal.html", report.render(executed, "proposal"))
    for section in (made.summary(), made.measured(), made.costs(), made.predicted()):
        if section:
            print(*section, sep="\n", end="\n\n")
    print(f"Table: {documents.proposal(folder).place}")
    print(f"Proposal: {page}")
    return 0


def proposal_for(folder: Path, **asked: Any) -> "Proposal":
    from ddlbench.analysis.proposal.page import Proposal
    from ddlbench.analysis.proposal.request import request

    folders.plan(folder)  # This reports a folder that holds no study.
    return Proposal(folder, request(**asked), partial(_billing, folder))


def _billing(folder: Path, run: "StoredRun") -> "Billing":
    """From the site as it is now, so that a price can be added after the study has run."""
    from ddlbench.analysis.proposal.sizes import Billing

    plan = folders.plan(folder)
    try:
        if run.site != plan.get("site", run.site):
            raise InputError("the study now names another site")
        site = _planned_site(folder)
    except (InputError, Trouble) as error:
        return Billing(
            prices=plan.get("prices", {}).get(run.site, {}),
            devices=_devices_as_recorded,
            note=f"The charges follow the study's own jobs, and not its site file: {error}.",
        )
    limits = [partition.max_time or math.inf for partition in site.partition]
    return Billing(
        prices=Prices(price=site.price, currency=site.currency, billing_units=site.billing_units),
        devices=partial(_devices_on, site),
        longest_job=max(limits, default=None),
    )


def _planned_site(folder: Path) -> "Site":
    from ddlbench.launch import launchers
    from ddlbench.study import stored

    keys = stored.planned_keys(folder)
    name = str(keys.get("site", "local"))
    if Path(name).suffix:
        name = str(folder / name)  # A relative path is relative to the study's file.
    return launchers.describe_site(name, count_gpus=keys.get("device") != "cpu")


def _devices_on(site: "Site", config: Config, run: "StoredRun", seconds: float) -> int:
    """The length of a job decides its partition, and some give out only whole nodes."""
    from ddlbench.implementations.descriptions import IMPLEMENTATIONS
    from ddlbench.launch.jobs import Job

    description = IMPLEMENTATIONS.get(config.implementation)
    processes = description.processes(config.workers) if description else config.workers
    task = replace(run.task, config=config, processes=processes, timeout=seconds)
    return Job(site.replacing(time_limit=None), [task]).devices


def _devices_as_recorded(config: Config, run: "StoredRun", seconds: float) -> int:
    """Each node has at least what Slurm gave each node of this run's job."""
    from ddlbench.analysis.proposal.description import job_script

    granted = run.outcome.get("resources", {})
    per_node = 0
    if config.device == "cuda":
        per_node = int(granted.get("gpus_on_node", 0))
    elif "#SBATCH --exclusive" in (job_script(run) or ""):
        cores = re.match(r"\d+", granted.get("cpus_per_node", ""))  # As in 128(x2).
        per_node = int(cores[0]) // config.threads if cores else 0
    return config.nodes * max(per_node, config.workers_per_node)
