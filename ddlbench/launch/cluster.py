"""What a Slurm cluster says about itself: its partitions, nodes and allocations."""

import os
import re
from collections import Counter
from dataclasses import dataclass
from datetime import datetime

from ddlbench.core.errors import InputError
from ddlbench.launch.jobs import Allocation
from ddlbench.launch.slurm_commands import NOT_FOUND, call, parse_limit, show
from ddlbench.study.sites import Partition, SiteFile

#: Node states as sinfo abbreviates them. A star marks a node that does not respond.
_OUT_OF_SERVICE = re.compile(r"down|dr(ai)?n|fail|futr|inval|maint|resv|unk|\*")
#: How far two of a cluster's clocks may differ. Beyond this, munge rejects Slurm's messages.
CLOCK_SKEW_SECONDS = 300


@dataclass(frozen=True, kw_only=True)
class Node:
    name: str
    partition: str
    is_in_default_partition: bool
    #: Slurm counts each hardware thread as one.
    cores: int
    threads_per_core: int
    gpus: int
    is_in_service: bool


def count_gpus(gres: str) -> int:
    """The GPUs in a list of generic resources, such as `gpu:a100:4(S:0-1),nvme:3500`."""
    without_sockets = re.sub(r"\(.*?\)", "", gres)
    matches = [re.fullmatch(r"gpu:(?:.*:)?(\d+)", entry) for entry in without_sockets.split(",")]
    return sum(int(match[1]) for match in matches if match)


# Nodes and partitions.


def nodes(partitions: list[str]) -> list[Node]:
    """The nodes of these partitions, or of the default one. Each is listed for each partition."""
    everywhere = _nodes_of_every_partition()
    existing = sorted({node.partition for node in everywhere})
    advice = f"name one of {', '.join(existing)} in a site file"
    for name in partitions:
        if name not in existing:
            raise InputError(f'Slurm has no partition "{name}"; {advice}')
    if partitions:
        chosen = [node for node in everywhere if node.partition in partitions]
    else:
        chosen = [node for node in everywhere if node.is_in_default_partition]
    if not chosen:
        raise InputError(f"Slurm has no default partition; {advice}")
    return chosen


def nodes_for_each_node(site: SiteFile) -> list[Node]:
    """Those of the first partition that can take the site's runs."""
    site_nodes = nodes(site.partition_names)
    if site.gpus_per_node:
        site_nodes = [node for node in site_nodes if node.gpus] or site_nodes
    for name in site.partition_names:
        if members := [node for node in site_nodes if node.partition == name]:
            return members
    return site_nodes


def _nodes_of_every_partition() -> list[Node]:
    answer = call("sinfo", "--all", "--noheader", "--Node", "--format=%P|%N|%c|%Z|%G|%t")
    if answer.returncode == NOT_FOUND:
        raise InputError("this site needs Slurm, and sinfo is not on PATH; use site: local")
    is_refused = "permission denied" in answer.stderr.lower()
    if is_refused or not (answer.returncode or "|" in answer.stdout):
        raise InputError(
            "Slurm does not show its nodes to you; give cores_per_node and gpus_per_node in a "
            "site file, and leave out each_node"
        )
    if answer.returncode:
        last_line = answer.stderr.strip().rpartition("\n")[2]
        raise InputError(f"Slurm does not answer: {last_line}")
    listed = []
    for line in answer.stdout.splitlines():
        if line.count("|") != 5:
            continue
        partition, name, cores, threads_per_core, gres, state = line.split("|")
        node = Node(
            name=name,
            partition=partition.rstrip("*"),
            is_in_default_partition=partition.endswith("*"),
            cores=int(cores.rstrip("+")),
            threads_per_core=int(threads_per_core.rstrip("+")),
            gpus=count_gpus(gres),
            is_in_service=not _OUT_OF_SERVICE.search(state),
        )
        listed.append(node)
    return listed


def fill_in(site: SiteFile, may_use_gpus: bool) -> SiteFile:
    """The site with its partitions' limits and its smallest node's size, where it gives none.

    For a study that may use GPUs, the nodes that have none are left out, unless all are like that.
    """
    site_nodes = nodes(site.partition_names)
    usable = site_nodes
    if may_use_gpus and site.gpus_per_node != 0:
        usable = [node for node in site_nodes if node.gpus] or site_nodes
    site = site.with_defaults(
        partition=[Partition(name=site_nodes[0].partition)],
        nodes=len({node.name for node in usable}),
        cores_per_node=min(node.cores for node in usable),
        threads_per_core=max(node.threads_per_core for node in usable),
        gpus_per_node=min(node.gpus for node in usable),
    )
    shown = {fields["PartitionName"]: fields for fields in show("partition")}
    partitions = []
    for partition in site.partition:
        partition = _with_limits(partition, shown.get(partition.name, {}))
        size = _size_of(partition, usable)
        if not size:
            # None of its nodes has a GPU, so it takes only jobs on the CPU.
            partition = partition.model_copy(update={"max_gpus": 0})
            size = _size_of(partition, site_nodes)
        most_nodes = min(partition.max_nodes or size, size)
        partitions.append(partition.model_copy(update={"max_nodes": most_nodes}))
    return site.replacing(partition=partitions)


def _size_of(partition: Partition, among: list[Node]) -> int:
    """An entry may name several partitions, but a job runs within one of them."""
    sizes = Counter(node.partition for node in among)
    return max(sizes[name] for name in partition.name.split(","))


def _with_limits(partition: Partition, fields: dict[str, str]) -> Partition:
    limits = {
        "max_nodes": partition.max_nodes or parse_limit(fields.get("MaxNodes")),
        "max_time": partition.max_time or parse_limit(fields.get("MaxTime")),
        "default_time": partition.default_time or parse_limit(fields.get("DefaultTime")),
    }
    return partition.model_copy(update=limits)


# Allocations.


def enclosing_job_id() -> str | None:
    return os.environ.get("SLURM_JOB_ID")


def enclosing_allocation() -> Allocation | None:
    """The running job that this process is inside.

    A shell may outlive the job that its variables name, and the id may by now be another job's.
    """
    job_id = enclosing_job_id()
    job = _running_job(job_id) if job_id else None
    if not job_id or not job or not _matches_our_variables(job):
        return None
    node_count = int(job["NumNodes"])
    # The variable has a form such as 72(x2),36.
    core_counts = re.findall(r"(?:^|,)(\d+)", os.environ.get("SLURM_JOB_CPUS_PER_NODE", ""))
    return Allocation(
        job_id=job_id,
        nodes=node_count,
        cores_per_node=min(map(int, core_counts), default=int(job["NumCPUs"]) // node_count),
        gpus_per_node=_gpus_per_node(job_id, job, node_count),
        other_resources=tuple(it for it in _requests_per_node(job) if it.split(":")[0] != "gpu"),
    )


def _matches_our_variables(job: dict[str, str]) -> bool:
    # The field has the form name(uid).
    is_ours = job["UserId"].endswith(f"({os.getuid()})")
    return is_ours and os.environ.get("SLURM_JOB_NODELIST") in (None, job["NodeList"])


def _gpus_per_node(job_id: str, job: dict[str, str], node_count: int) -> int:
    """Those of the node that has fewest. With --gpus, Slurm may divide them unevenly."""
    details = call("scontrol", "--all", "--oneliner", "--details", "show", "job", job_id).stdout
    # Each group of like nodes has an entry such as CPU_IDs=0-3 Mem=0 GRES=gpu:4(IDX:0-3).
    by_group = [
        count_gpus(gres) for gres in re.findall(r" CPU_IDs=\S* Mem=\S* GRES=(\S*)", details)
    ]
    if any(by_group):
        return min(by_group)
    totals = job.get("AllocTRES") or job.get("TRES", "")
    if gpus := re.search(r"gres/gpu=(\d+)", totals):
        return int(gpus[1]) // node_count
    # Without accounting, the totals leave GPUs out.
    return count_gpus(",".join(_requests_per_node(job)))


def _requests_per_node(job: dict[str, str]) -> list[str]:
    """The generic resources that the job asked for on each node, as --gres spells them."""
    # Depending on Slurm's release, each has the form gres:gpu:4, gres/gpu:4 or gres/gpu=4.
    request = re.sub(r"gres[:/]", "", job.get("TresPerNode", ""))
    return [entry for entry in request.replace("=", ":").split(",") if entry not in ("", "none")]


def is_still_running(job_id: str, since: float) -> bool:
    """Whether the job that had this id at the time `since` is running.

    A job that was submitted after that time is another one, which has been given the same id.
    """
    job = _running_job(job_id)
    if job is None:
        return False
    submitted_at = datetime.fromisoformat(job["SubmitTime"]).timestamp()
    return submitted_at <= since + CLOCK_SKEW_SECONDS


def _running_job(job_id: str) -> dict[str, str] | None:
    return next((job for job in show("job", job_id) if job.get("JobState") == "RUNNING"), None)
