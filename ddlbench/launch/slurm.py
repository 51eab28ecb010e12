"""The launcher for Slurm. It uses Slurm's own commands, and works with or without accounting.

This file is about ddlbench's own jobs. cluster.py has the questions about the cluster itself.
"""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ddlbench.core.errors import InputError
from ddlbench.core.tasks import Task
from ddlbench.launch import cluster
from ddlbench.launch.jobs import REPORT_JOB, Job
from ddlbench.launch.launcher import (
    Allocation,
    Busy,
    JobState,
    Launcher,
    OpenJob,
    Refused,
    Unanswered,
    log_path,
)
from ddlbench.study.sites import Site, SiteFile

REPORT_MINUTES = 15

#: The status of the tasks that a job leaves unfinished, by the job's final state. Any other state,
#: even one that is new to us, means that the job is not over.
ENDINGS = {
    "BOOT_FAIL": "failed",
    "CANCELLED": "cancelled",
    "COMPLETED": "failed",
    "DEADLINE": "timeout",
    "FAILED": "failed",
    "NODE_FAIL": "failed",
    "OUT_OF_MEMORY": "out_of_memory",
    "PREEMPTED": "cancelled",
    "TIMEOUT": "timeout",
}
#: sbatch accepts a job that has one of these reasons, and then leaves it pending for ever.
_HOPELESS_REASON = re.compile(
    r"Partition(TimeLimit|NodeLimit|Config)|Max\w*Per(Job|Node)|QOSMin|NotAllowed|BadConstraints"
    r"|NeverSat"
)
#: sbatch's errors that pass. A full queue and too long a job share one message, and differ only in
#: the code that comes before it.
_TEMPORARY_ERROR = re.compile(r"(Max|Grp)Submit|Unable to contact|temporarily|try again", re.I)
#: sbatch's errors after which the controller may still have queued the job.
_NO_ANSWER = re.compile(r"timed out|Zero Bytes")


class Slurm(Launcher):
    name = "slurm"
    command = "sbatch"
    rerun_hint = "Submit it again with sbatch"
    job_id_variable = "$SLURM_JOB_ID"
    can_detach = True
    poll_seconds = 60.0

    def describe(self, site: SiteFile, count_gpus: bool) -> Site:
        site = _with_users_defaults(site)
        if site.cores_per_gpu and site.gpus_per_node:
            site = site.with_defaults(cores_per_node=site.cores_per_gpu * site.gpus_per_node)
        # A site that gives both can be planned for on any machine, because Slurm is not asked.
        if site.cores_per_node is None or site.gpus_per_node is None:
            site = cluster.fill_in(site)
        _check_time_limit(site)
        return Site.model_construct(
            **dict(site),
            is_one_machine=False,
            may_oversubscribe_cores=False,
            can_start_mpi=True,
            enforces_time_limits=True,
        )

    def node_states(self, site: Site) -> dict[str, bool]:
        return {node.name: node.is_in_service for node in cluster.nodes(site.partition_names[:1])}

    def free_queue_slots(self, site: Site) -> int | None:
        return cluster.free_queue_slots(site)

    def job_header(self, job: Job, folder: Path) -> list[str]:
        resources = job.resources
        request = {
            "nodes": resources.nodes,
            "ntasks": resources.processes,
            "ntasks-per-node": resources.processes_per_node,
            "cpus-per-task": None if job.core_masks(resources) else resources.cores_per_process,
            "nodelist": job.node,
            "time": job.minutes,
            "partition": job.partition.name if job.partition else None,
        }
        options = _sbatch_options(job.site, job.name, folder, request, resources.gpus_per_node)
        if job.is_exclusive:
            options.append("--exclusive")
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
        gpus = 1 if site.gpus_per_node else 0
        options = _sbatch_options(site, REPORT_JOB, folder, request, gpus)
        return _header([*options, *site.sbatch_options])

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
        command += ["--export=ALL", "--kill-on-bad-exit"]
        for option in job.site.srun_options:
            command += shlex.split(option)
        return command

    def node_starter(self, job: Job) -> list[str]:
        nodes = job.resources.nodes
        one_per_node = [f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1"]
        return ["srun", *one_per_node, "--export=ALL", "--overlap"]

    def submit(self, job: OpenJob, after: Sequence[str]) -> str:
        options = ["--parsable", f"--comment={job.token}", f"--chdir={job.folder}"]
        if after:
            options.append(f"--dependency=afterany:{':'.join(after)}")
        answer = cluster.call("sbatch", *options, str(job.script_path))
        if answer.returncode == 0:
            # In a federation, the answer has the form id;cluster.
            return answer.stdout.split()[-1].partition(";")[0]
        message = " ".join(answer.stderr.replace("sbatch: error: ", "").split())
        if _NO_ANSWER.search(message):
            raise Unanswered(message)
        if _TEMPORARY_ERROR.search(message):
            raise Busy(message)
        raise Refused(message)

    def states(self, jobs: Sequence[OpenJob]) -> list[JobState]:
        queued = _in_queue(jobs)
        remembered = _in_accounting([job for job in jobs if job.token not in queued])
        states = []
        for job in jobs:
            if listing := queued.get(job.token) or remembered.get(job.token):
                states.append(job_state(listing))
            else:
                states.append(JobState(job_id=job.job_id, detail="left the queue", ending="failed"))
        return states

    def cancel(self, jobs: Sequence[OpenJob]) -> None:
        if jobs and (queued := _in_queue(jobs)):
            cluster.call("scancel", *(listing.job_id for listing in queued.values()))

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


@dataclass(frozen=True)
class Listing:
    """One job as squeue or sacct lists it."""

    job_id: str
    state: str
    #: Why it is pending. squeue says "None" if there is no reason.
    reason: str = "None"

    @property
    def ending(self) -> str | None:
        # sacct adds to a state, as in "CANCELLED by 123" or "CANCELLED+".
        return ENDINGS.get(self.state.split()[0].rstrip("+"))


def job_state(listing: Listing) -> JobState:
    if listing.state != "PENDING" or listing.reason == "None":
        return JobState(job_id=listing.job_id, detail=listing.state, ending=listing.ending)
    is_hopeless = bool(_HOPELESS_REASON.search(listing.reason))
    if listing.reason == "PartitionNodeLimit":
        # Slurm also gives this reason while nodes are merely down or drained.
        is_hopeless = cluster.has_impossible_size(listing.job_id)
    detail = f"{listing.state} ({listing.reason})"
    return JobState(job_id=listing.job_id, detail=detail, is_hopeless=is_hopeless)


def _in_queue(jobs: Sequence[OpenJob]) -> dict[str, Listing]:
    """Those of these jobs that squeue lists, by token.

    An id alone does not identify a job, because a controller that has lost its state gives the
    same ids out again. The token is the job's comment. Some sites overwrite comments, so a job is
    also recognised by its id together with the path of its script.
    """
    selection = [f"--user={os.getuid()}", "--all", "--states=all"]
    answer = cluster.call("squeue", *selection, "--noheader", "--format=%i|%T|%r|%k|%o")
    if answer.returncode:
        raise Busy(answer.stderr.strip())
    tokens = {job.token for job in jobs}
    listings = {}
    for line in answer.stdout.splitlines():
        if line.count("|") < 4:
            continue
        # Both the comment and the script's path may contain the separator.
        job_id, state, reason, comment_and_script = line.split("|", 3)
        comment = comment_and_script.partition("|")[0]
        if comment in tokens:
            listings[comment] = Listing(job_id, state, reason)
            continue
        for job in jobs:
            if job.job_id == job_id and comment_and_script.endswith(f"|{job.script_path}"):
                listings[job.token] = Listing(job_id, state, reason)
    return listings


def _in_accounting(jobs: Sequence[OpenJob]) -> dict[str, Listing]:
    """Those of these jobs whose end sacct remembers, by token. There are none without accounting.

    Few sites store comments, so here a job is recognised by its id and its working folder.
    """
    tokens = {(job.job_id, _as_accounted(job.folder)): job.token for job in jobs if job.job_id}
    if not tokens:
        return {}
    job_ids = ",".join(job_id for job_id, _ in tokens)
    # With --duplicates, sacct lists every job that has had an id, and the latest comes last.
    selection = [f"--jobs={job_ids}", "--allocations", "--duplicates"]
    form = ["--noheader", "--parsable2", "--format=JobID,State,WorkDir"]
    listings = {}
    for line in cluster.call("sacct", *selection, *form).stdout.splitlines():
        if line.count("|") < 2:
            continue
        job_id, state, folder = line.split("|", 2)
        if token := tokens.get((job_id, _as_accounted(folder))):
            listings[token] = Listing(job_id, state)
    return {token: listing for token, listing in listings.items() if listing.ending}


def _as_accounted(path: str) -> str:
    """Slurm's accounting may store a double quote as a backtick."""
    return path.replace('"', "`")
