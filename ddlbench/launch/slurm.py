"""Slurm, through its own commands. It works with or without accounting."""

import os
import re
from pathlib import Path

from ddlbench.launch.scheduler import Busy, Doubtful, Refused, State
from ddlbench.records import Record
from ddlbench.study.cluster import call, limit, show

#: A state that is not listed, even one never seen before, means that the job is not over.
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
# sbatch accepts these jobs and then leaves them pending for ever.
_HOPELESS = re.compile(
    r"Partition(TimeLimit|NodeLimit|Config)|Max\w*Per(Job|Node)|QOSMin|NotAllowed|BadConstraints"
    r"|NeverSat"
)
# A full queue and too long a job share one message, and differ only in the code before it.
_PASSING = re.compile(r"(Max|Grp)Submit|Unable to contact|temporarily|try again", re.IGNORECASE)


class Slurm:
    poll_seconds = 60.0

    def submit(self, script: Path, token: str, after: list[str]) -> str:
        options = ["--parsable", f"--comment={token}", f"--chdir={script.parents[1]}"]
        if after:
            options.append(f"--dependency=afterany:{':'.join(after)}")
        answer = call("sbatch", *options, str(script))
        if answer.returncode:
            message = " ".join(answer.stderr.replace("sbatch: error: ", "").split())
            if re.search("timed out|Zero Bytes", message):
                raise Doubtful(message)
            raise Busy(message) if _PASSING.search(message) else Refused(message)
        return answer.stdout.split()[-1].split(";")[0]  # on a federation it is "id;cluster"

    def states(self, jobs: list[Record]) -> list[State]:
        mine = [f"--user={os.getuid()}", "--all", "--states=all", "--noheader"]
        answer = call("squeue", *mine, "--format=%k|%i|%T|%r")
        if answer.returncode:
            raise Busy(answer.stderr.strip())
        rows = [line.rsplit("|", 3) for line in answer.stdout.splitlines() if line.count("|") >= 3]
        known_as = {key: row[1:] for row in rows for key in row[:2]}  # by token and by id
        own = (known_as.get(job["job_id"]) or known_as.get(job["token"]) for job in jobs)
        found = [state(*row) if row else None for row in own]
        purged = [job["job_id"] for job, known in zip(jobs, found, strict=True) if not known]
        remembered = _accounting(list(filter(None, purged)))
        return [
            known
            or remembered.get(job["job_id"])
            or State(job["job_id"], "left the queue", "failed")
            for job, known in zip(jobs, found, strict=True)
        ]

    def cancel(self, job_ids: list[str]) -> None:
        if job_ids:
            call("scancel", *job_ids)


def state(job_id: str, name: str, reason: str = "None") -> State:
    word = name.split()[0].rstrip("+")  # sacct says "CANCELLED by 123"
    is_waiting = word == "PENDING" and reason != "None"
    detail = f"{name} ({reason})" if is_waiting else name
    is_hopeless = is_waiting and bool(_HOPELESS.search(reason))
    if is_hopeless and reason == "PartitionNodeLimit":
        is_hopeless = _is_too_large_or_small(job_id)
    return State(job_id, detail, ENDINGS.get(word), is_hopeless)


def _is_too_large_or_small(job_id: str) -> bool:
    """Slurm gives the same reason when nodes are only down or drained, which passes."""
    for job in show("job", job_id):
        nodes = int(job["NumNodes"].partition("-")[0])
        for partition in show("partition", job["Partition"]):
            most = min(int(partition["TotalNodes"]), limit(partition["MaxNodes"]) or nodes)
            return not int(partition["MinNodes"]) <= nodes <= most
    return False


def _accounting(job_ids: list[str]) -> dict[str, State]:
    """How jobs that have left the queue ended. Empty where there is no accounting."""
    if not job_ids:
        return {}
    options = ["--allocations", "--noheader", "--parsable2", "--format=JobID,State"]
    lines = call("sacct", *options, f"--jobs={','.join(job_ids)}").stdout.splitlines()
    states = [state(*line.split("|")) for line in lines if line.count("|") == 1]
    return {found.job_id: found for found in states if found.job_id and found.ended}
