"""The launcher for Slurm. It uses Slurm's own commands, and works with or without accounting.

This file says how jobs ask for resources. slurm_jobs.py submits, queries and cancels them, and
cluster.py has the questions about the cluster itself.
"""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ddlbench.core.errors import InputError
from ddlbench.core.tasks import Task
from ddlbench.launch import cluster, slurm_commands, slurm_jobs, slurm_limits
from ddlbench.launch.jobs import REPORT_JOB, Allocation, Job
from ddlbench.launch.launcher import (
    JobState,
    Launcher,
    OpenJob,
    log_path,
)
from ddlbench.study.sites import Site, SiteFile

REPORT_MINUTES = 15
#: salloc, sbatch and srun leave their own requests in these variables, and srun takes them as
#: options. An enclosing allocation's would clash with what our steps ask for.
_INHERITED_REQUESTS = (
    "SLURM_GPUS SLURM_GPUS_PER_NODE SLURM_GPUS_PER_SOCKET SLURM_GPUS_PER_TASK",
    "SLURM_GRES SLURM_STEP_GRES SLURM_TRES_PER_TASK SLURM_GPU_BIND SLURM_TRES_BIND",
    "SLURM_CPUS_PER_GPU SLURM_MEM_PER_GPU SLURM_NTASKS_PER_GPU SLURM_NTASKS_PER_TRES",
    "SLURM_CPUS_PER_TASK SRUN_CPUS_PER_TASK SLURM_CPU_BIND SLURM_DISTRIBUTION",
)


class Slurm(Launcher):
    name = "slurm"
    command = "sbatch"
    rerun_hint = "Submit it again with sbatch"
    job_id_variable = "$SLURM_JOB_ID"
    can_detach = True
    poll_seconds = 60.0
    is_shared = True

    def describe(self, site: SiteFile, count_gpus: bool) -> Site:
        site = _with_users_defaults(site)
        if site.cores_per_gpu and site.gpus_per_node:
            site = site.with_defaults(cores_per_node=site.cores_per_gpu * site.gpus_per_node)
        # A site that gives both can be planned for on any machine, because Slurm is not asked.
        if site.cores_per_node is None or site.gpus_per_node is None:
            site = cluster.fill_in(site, may_use_gpus=count_gpus)
        _check_time_limit(site)
        return Site.model_construct(
            **dict(site),
            is_one_machine=False,
            may_oversubscribe_cores=False,
            can_start_mpi=True,
            enforces_time_limits=True,
        )

    def node_states(self, site: Site) -> dict[str, bool]:
        return {node.name: node.is_in_service for node in cluster.nodes_for_each_node(site)}

    def free_queue_slots(self, site: Site) -> int | None:
        return slurm_limits.free_queue_slots(site)

    def job_header(self, job: Job, folder: Path) -> list[str]:
        resources = job.resources
        request = {
            "nodes": resources.nodes,
            "ntasks": resources.processes,
            "ntasks-per-node": resources.processes_per_node,
            "cpus-per-task": None if job.core_masks(resources) else resources.cores_per_process,
            "threads-per-core": 1 if job.takes_whole_cores else None,
            "nodelist": job.node,
            "time": job.minutes,
            "partition": job.partition.name if job.partition else None,
        }
        options = _sbatch_options(job.site, job.name, folder, request, resources.gpus_per_node)
        if job.is_exclusive:
            options.append("--exclusive")
        if job.uses_scratch:
            options += job.site.scratch_request
        return _header([*options, *job.site.sbatch_options])

    def report_header(self, site: Site, folder: Path) -> list[str]:
        first = site.partition[0] if site.partition else None
        minutes = REPORT_MINUTES
        if first and first.max_time:
            minutes = min(minutes, int(first.max_time // 60))
        partition_name = site.report_partition or (first.name if first else None)
        request = {"nodes": 1, "ntasks": 1, "time": minutes, "partition": partition_name}
        if site.report_partition:
            return _header(_sbatch_options(site, REPORT_JOB, folder, request, gpus_per_node=0))
        # It is queued like the runs. A partition of GPU nodes may refuse a job that asks for none.
        gpus = 1 if site.gpus_per_node and not (first and first.max_gpus == 0) else 0
        options = _sbatch_options(site, REPORT_JOB, folder, request, gpus)
        return _header([*options, *site.sbatch_options])

    def job_preamble(self, job: Job) -> list[str]:
        return [f"unset {names}" for names in _INHERITED_REQUESTS] if job.allocation else []

    def rank_starter(self, job: Job, task: Task) -> list[str]:
        """srun is told every number, because what it inherits depends on Slurm's release."""
        resources = task.resources
        command = ["srun", f"--nodes={resources.nodes}", f"--ntasks={resources.processes}"]
        if masks := job.core_masks(resources):
            command.append(f"--cpu-bind=mask_cpu:{','.join(map(hex, masks))}")
        else:
            command.append(f"--cpus-per-task={resources.cores_per_process}")
            if isinstance(job.site.core_binding, str):
                command.append(f"--cpu-bind={job.site.core_binding}")
        command.append(f"--distribution=plane={resources.processes_per_node}")
        site_options = [word for option in job.site.srun_options for word in shlex.split(option)]
        command += _share_of_allocation(job, resources.gpus_per_node, site_options)
        return [*command, "--export=ALL", "--kill-on-bad-exit", "--label", *site_options]

    def node_starter(self, job: Job) -> list[str]:
        # In a larger allocation, Slurm may have put the job's steps on any of the nodes.
        nodes = job.allocation.nodes if job.allocation else job.resources.nodes
        one_per_node = [f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1"]
        share = _share_of_allocation(job, gpus=0, site_options=[])
        return ["srun", *one_per_node, *share, "--export=ALL", "--overlap"]

    def chosen_clusters(self) -> str:
        return slurm_commands.chosen_clusters()

    def submit(self, job: OpenJob, after: Sequence[str]) -> str:
        return slurm_jobs.submit(job, after)

    def states(self, jobs: Sequence[OpenJob]) -> list[JobState]:
        return slurm_jobs.states(jobs)

    def cancel(self, jobs: Sequence[OpenJob]) -> None:
        slurm_jobs.cancel(jobs)

    def enclosing_allocation(self) -> Allocation | None:
        return cluster.enclosing_allocation()

    def enclosing_allocation_id(self) -> str | None:
        return cluster.enclosing_job_id()

    def is_allocation_running(self, job: OpenJob) -> bool:
        if not job.allocation:
            return False
        try:
            started_at = job.record_path.stat().st_mtime
        except FileNotFoundError:
            # Its driver has seen it end.
            return False
        return cluster.is_still_running(job.allocation, since=started_at)


def _share_of_allocation(job: Job, gpus: int, site_options: list[str]) -> list[str]:
    """The options by which a step takes its GPUs and memory from an enclosing allocation.

    A step that names neither gets its job's request. That suits the jobs that we submit. But inside
    `salloc --gpus=8`, even a step on one node would need all eight GPUs.
    """
    if job.allocation is None:
        return []
    options = []
    if not any(re.match(r"--gres(=|$)|--gpus|-G", option) for option in site_options):
        # A step gets only what it names, and the network's adapters may be among the others.
        resources = [f"gpu:{gpus}"] if gpus else []
        resources += job.allocation.other_resources
        options.append(f"--gres={','.join(resources) or 'none'}")
    if not any(re.match(r"--mem(=|$|-per-)", option) for option in site_options):
        # This shares all of the job's memory, even if the step of the user's shell holds it.
        options.append("--mem=0")
    return options


def _with_users_defaults(site: SiteFile) -> SiteFile:
    """sbatch is run without these variables, so they are written into the scripts instead."""
    keys = ("account", "qos", "partition")
    values: dict[str, Any] = {key: os.environ.get(f"SBATCH_{key.upper()}") for key in keys}
    parsed = SiteFile(**values)
    return site.with_defaults(**{key: getattr(parsed, key) for key in keys})


def _check_time_limit(site: SiteFile) -> None:
    limits = [partition.max_time for partition in site.partition if partition.max_time]
    is_every_partition_limited = bool(limits) and len(limits) == len(site.partition)
    if site.time_limit and is_every_partition_limited and site.time_limit > max(limits):
        raise InputError(
            f"site {site.name}: time_limit is over the partition's limit "
            f"of {max(limits) / 60:,.0f} minutes"
        )


def _sbatch_options(
    site: Site, job_name: str, folder: Path, request: Mapping[str, object], gpus_per_node: int
) -> list[str]:
    """The options of the request that have a value, and those that every job gets."""
    values = {**request, "account": site.account, "qos": site.qos}
    if site.memory_per_gpu and gpus_per_node:
        values["mem"] = f"{site.memory_per_gpu * gpus_per_node // 2**20}M"
    options = [f"--job-name=ddlbench-{job_name}"]
    options += [f"--{name}={value}" for name, value in values.items() if value]
    if gpus_per_node:
        # GPUs are requested per node and not per rank, because NCCL has to see its peers' devices.
        options.append(site.gpu_request.replace("{gpus}", str(gpus_per_node)))
    # To sbatch, % begins a pattern such as %j.
    log = str(log_path(folder, job_name)).replace("%", "%%").replace('"', '\\"')
    return [*options, f'--output="{log}"', "--open-mode=append", "--no-requeue"]


def _header(options: list[str]) -> list[str]:
    return [f"#SBATCH {option}" for option in options]
