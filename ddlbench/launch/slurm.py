"""Slurm, through its own commands. It works with or without accounting."""

import os
import re
from pathlib import Path

from ddlbench.launch.launcher import OpenJob
from ddlbench.launch.scheduler import Busy, Doubtful, Refused, State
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

    def states(self, jobs: list[OpenJob]) -> list[State]:
        listed = _in_queue(jobs)
        purged = [job for job in jobs if job.token not in listed]
        remembered = _accounting([job.job_id for job in purged if job.job_id])
        return [
            state(*listed[job.token])
            if job.token in listed
            else remembered.get(job.job_id or "") or State(job.job_id, "left the queue", "failed")
            for job in jobs
        ]

    def cancel(self, jobs: list[OpenJob]) -> None:
        if jobs and (listed := _in_queue(jobs)):
            call("scancel", *(job_id for job_id, _, _ in listed.values()))


def _in_queue(jobs: list[OpenJob]) -> dict[str, tuple[str, str, str]]:
    """The id, state and reason of each of these jobs that squeue lists, by its token.

    An id alone does not identify a job, because a controller that has lost its state gives the
    same ids out again. The token is the job's comment. Some sites overwrite comments, so a job is
    also recognised by its id together with the path of its script.
    """
    mine = [f"--user={os.getuid()}", "--all", "--states=all", "--noheader"]
    answer = call("squeue", *mine, "--format=%i|%T|%r|%k|%o")
    if answer.returncode:
        raise Busy(answer.stderr.strip())
    by_token = {job.token: job for job in jobs}
    by_id = {job.job_id: job for job in jobs}
    listed = {}
    for line in answer.stdout.splitlines():
        if line.count("|") < 4:
            continue
        job_id, name, reason, comment_and_script = line.split("|", 3)
        job = by_token.get(comment_and_script.partition("|")[0])
        if job is None and (namesake := by_id.get(job_id)):
            script = f"{namesake.folder}/jobs/{namesake.name}.sbatch"
            job = namesake if comment_and_script.endswith(f"|{script}") else None
        if job:
            listed[job.token] = job_id, name, reason
    return listed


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
