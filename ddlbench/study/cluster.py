"""What Slurm says of itself: its partitions, nodes, queue limits and the job that we are inside."""

import getpass
import os
import re
import subprocess
from dataclasses import dataclass

from ddlbench.core import spelling
from ddlbench.core.errors import InputError

# An enclosing job's variables would resize our steps, a user's defaults filter our queries, and
# SBATCH_ variables outrank a script's own options.
_INHERITED = ("SLURM_", "SRUN_", "SBATCH_", "SQUEUE_", "SINFO_", "SCANCEL_", "SACCT_")
_KEPT = (
    *("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT"),
    *("SBATCH_RESERVATION", "SBATCH_CONSTRAINT"),
)


@dataclass(frozen=True)
class Node:
    name: str
    cores: int
    gpus: int
    is_up: bool


@dataclass(frozen=True)
class Allocation:
    job_id: str
    nodes: int
    cores: int  # of its smallest node
    gpus: int  # a node


def call(*command: str) -> subprocess.CompletedProcess[str]:
    env = {k: v for k, v in os.environ.items() if k in _KEPT or not k.startswith(_INHERITED)}
    if clusters := os.environ.get("SBATCH_CLUSTERS"):  # queries must go where the jobs do
        env["SLURM_CLUSTERS"] = clusters
    try:
        return subprocess.run(command, capture_output=True, text=True, env=env, check=False)
    except FileNotFoundError:
        return subprocess.CompletedProcess(command, 127, "", f"{command[0]} is not on PATH")


def show(*what: str) -> list[dict[str, str]]:
    """The fields of each thing that `scontrol show` lists. Empty if it does not answer."""
    lines = call("scontrol", "--all", "--oneliner", "show", *what).stdout.splitlines()
    return [
        dict(reversed(re.findall(r"(?:^| )(\w+)=(\S*)", line))) for line in lines if "=" in line
    ]


def limit(text: str | None) -> int | None:
    """A count, or a time in seconds. None for UNLIMITED and NONE."""
    return round(spelling.seconds(text)) if text and text[0].isdigit() else None


def nodes(partitions: list[str]) -> tuple[list[str], list[Node]]:
    """These partitions, or else the default one, and their nodes."""
    answer = call("sinfo", "--all", "--noheader", "--Node", "--format=%P|%N|%c|%G|%t")
    if answer.returncode == 127:
        raise InputError("this site needs Slurm, and sinfo is not on PATH; use site: local")
    if answer.returncode:
        raise InputError(f"Slurm does not answer: {answer.stderr.strip().splitlines()[-1]}")
    rows = [line.split("|") for line in answer.stdout.splitlines() if line.count("|") == 4]
    known = sorted({row[0].rstrip("*") for row in rows})
    wanted = partitions or sorted({p[:-1] for p, *_ in rows if p.endswith("*")})
    missing = [f'partition "{name}"' for name in wanted if name not in known]
    if missing or not wanted:
        lacking = missing[0] if missing else "default partition"
        raise InputError(f"Slurm has no {lacking}; name one of {', '.join(known)} in a site file")
    found = {
        name: Node(name, int(cores.rstrip("+")), count_gpus(gres), not _is_out(state))
        for partition, name, cores, gres, state in rows
        if partition.rstrip("*") in wanted
    }
    return wanted, list(found.values())


def _is_out(state: str) -> bool:
    return bool(re.search(r"down|dr(ai)?n|fail|futr|inval|maint|resv|unk|\*", state))


def count_gpus(gres: str) -> int:
    """Of a GRES string such as `gpu:a100:4(S:0-1),nvme:3500`."""
    entries = re.sub(r"\(.*?\)", "", gres).split(",")
    return sum(
        int(entry.split(":")[-1]) for entry in entries if re.fullmatch(r"gpu:(.*:)?\d+", entry)
    )


def is_running(job_id: str) -> bool:
    return any(job["JobState"] == "RUNNING" for job in show("job", job_id))


def enclosing() -> Allocation | None:
    """The running job that this process is inside. A shell may outlive the one that it names."""
    job_id = os.environ.get("SLURM_JOB_ID")
    job = next(iter(show("job", job_id)), {}) if job_id else {}
    if not job_id or job.get("JobState") != "RUNNING":
        return None
    count = int(job["NumNodes"])
    listed = re.findall(r"(?:^|,)(\d+)", os.environ.get("SLURM_JOB_CPUS_PER_NODE", ""))
    cores = min(map(int, listed), default=int(job["NumCPUs"]) // count)
    # Without accounting, the totals leave GPUs out.
    total = re.search(r"gres/gpu=(\d+)", job.get("AllocTRES") or job.get("TRES", ""))
    asked = count_gpus(re.sub(r"gres[:/]", "", job.get("TresPerNode", "")).replace("=", ":"))
    return Allocation(job_id, count, cores, int(total[1]) // count if total else asked)


def queue_room(account: str | None, qos: str | None, partitions: list[str]) -> int | None:
    """How many more jobs this user may submit, if accounting tells of a limit."""

    def table(*query: str) -> list[list[str]]:
        answer = call("sacctmgr", "--noheader", "--parsable2", "show", *query)
        return [line.split("|") for line in answer.stdout.splitlines() if not answer.returncode]

    user = getpass.getuser()
    if not (default := table("user", user, "format=DefaultAccount")):
        return None
    account = account or default[0][0]
    fields = "format=Partition,MaxSubmit,DefaultQOS"
    rows = table("association", f"user={user}", f"account={account}", fields)
    own = [row for row in rows if row[0] in ("", *partitions)]
    names = {qos} if qos else {row[2] or "normal" for row in own}
    names |= {found.get("QoS", "") for name in partitions for found in show("partition", name)}
    per_qos = [most for name, most in table("qos", "format=Name,MaxSubmitPU") if name in names]
    limits = [int(most) for most in [*(row[1] for row in own), *per_qos] if most.isdigit()]
    if not limits:
        return None
    queued = call("squeue", "--noheader", "--array", f"--user={user}", f"--account={account}")
    return min(limits) - len(queued.stdout.splitlines())
