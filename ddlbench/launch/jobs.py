"""Grouping tasks into jobs, and writing each job's script."""

import math
import random
import shlex
import sys
from collections import defaultdict
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

import jinja2

from ddlbench.records import digest
from ddlbench.resources import SHIPPED
from ddlbench.spec import Spec
from ddlbench.study.sites import Site

#: Allowed for each task on top of its timeout, for starting and stopping it.
MARGIN_SECONDS = 60


@dataclass(frozen=True)
class Job:
    """Tasks that need the same allocation, run one after another."""

    specs: list[Spec]

    @cached_property
    def name(self) -> str:
        spec, unique = self.specs[0], digest([spec.path for spec in self.specs])[:6]
        if spec.kind == "profile":
            return f"profile-{unique}"
        return f"{spec.config.implementation}-w{spec.config.workers}-r{spec.repeat}-{unique}"

    def script(self, site: Site, folder: Path, worker: str) -> str:
        spec, config = self.specs[0], self.specs[0].config
        workers_per_task = config.workers // spec.processes
        tasks_per_node = config.workers_per_node // workers_per_task
        # srun gets these again, since some releases of Slurm do not hand --cpus-per-task on.
        shape = [
            f"--nodes={config.nodes}",
            f"--ntasks={spec.processes}",
            f"--cpus-per-task={config.threads * workers_per_task}",
        ]
        seconds = spec.timeout and (spec.timeout + MARGIN_SECONDS) * len(self.specs)
        seconds = min(filter(None, (seconds, site.time_limit)), default=None)
        optional = {
            # For the node, not the task: NCCL has to see its peers' devices.
            "gpus-per-node": config.device == "cuda" and config.workers_per_node,
            "time": seconds and math.ceil(seconds / 60),
            "account": site.account,
            "partition": site.partition,
        }
        log = str(folder / "jobs" / self.name).replace("%", "%%").replace('"', '\\"')
        sbatch = [
            f"--job-name=ddlbench-{self.name}",
            *shape,
            f"--ntasks-per-node={tasks_per_node}",
            *(f"--{name}={value}" for name, value in optional.items() if value),
            f'--output="{log}.log"',
            "--open-mode=append",
            "--no-requeue",
            *site.sbatch_options,
        ]
        srun = [
            *shape,
            f"--distribution=plane={tasks_per_node}",
            "--export=ALL",
            "--kill-on-bad-exit",
        ]
        return _template().render(
            sbatch=[] if site.is_local else sbatch,
            srun=[] if site.is_local else srun,
            setup=site.setup,
            folder=str(folder),
            python=sys.executable,
            worker=worker,
            tasks=[spec.path for spec in self.specs],
        )


def group(specs: list[Spec], seed: int) -> list[Job]:
    """A job for each implementation, allocation and repeat; profiles first, then repeat by repeat.

    Within a repeat the order is random, so that drift in the machine favours no implementation.
    """
    shuffled = sorted(specs, key=lambda spec: spec.path)
    random.Random(seed).shuffle(shuffled)
    groups = defaultdict(list)
    for spec in shuffled:
        config, turn = spec.config, -1 if spec.kind == "profile" else spec.repeat
        allocation = config.workers, config.workers_per_node, config.threads, config.device
        groups[turn, config.implementation, allocation].append(spec)
    return [Job(groups[key]) for key in sorted(groups, key=lambda key: key[0])]


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True)
    environment.filters["quote"] = shlex.quote
    return environment.from_string((SHIPPED / "slurm" / "job.sbatch.j2").read_text())
