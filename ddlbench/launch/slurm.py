"""Slurm, through its own commands. It works with or without accounting."""

import os
import re
import subprocess
from pathlib import Path

from ddlbench.launch.scheduler import Busy, Refused, State
from ddlbench.records import Record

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
    r"Partition(TimeLimit|NodeLimit|Config)|Max\w*PerJob|BadConstraints|NeverSat"
)
_PASSING = re.compile(r"MaxSubmit|Unable to contact|timed out|temporarily|try again", re.IGNORECASE)


class Slurm:
    poll_seconds = 15.0

    def submit(self, script: Path, token: str, after: list[str]) -> str:
        options = ["--parsable", f"--comment={token}", f"--chdir={script.parents[1]}"]
        if after:
            options.append(f"--dependency=afterany:{':'.join(after)}")
        answer = _call("sbatch", *options, str(script))
        if answer.returncode:
            message = " ".join(answer.stderr.replace("sbatch: error: ", "").split())
            raise Busy(message) if _PASSING.search(message) else Refused(message)
        return answer.stdout.split()[-1].split(";")[0]  # on a federation it is "id;cluster"

    def states(self, jobs: list[Record]) -> list[State]:
        mine = [f"--user={os.getuid()}", "--all", "--states=all", "--noheader"]
        answer = _call("squeue", *mine, "--format=%k|%i|%T|%r")
        if answer.returncode:
            raise Busy(answer.stderr.strip())
        rows = [line.rsplit("|", 3) for line in answer.stdout.splitlines() if line.count("|") >= 3]
        by_token = {token: state(*rest) for token, *rest in rows}
        by_id = {found.job_id: found for found in (state(*row[1:]) for row in rows)}
        found = [by_id.get(job["job_id"]) or by_token.get(job["token"]) for job in jobs]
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
            _call("scancel", *job_ids)


def state(job_id: str, name: str, reason: str = "None") -> State:
    word = name.split()[0].rstrip("+")  # sacct says "CANCELLED by 123"
    is_waiting = word == "PENDING" and reason != "None"
    detail = f"{name} ({reason})" if is_waiting else name
    return State(job_id, detail, ENDINGS.get(word), is_waiting and bool(_HOPELESS.search(reason)))


def _accounting(job_ids: list[str]) -> dict[str, State]:
    """How jobs that have left the queue ended. Empty where there is no accounting."""
    if not job_ids:
        return {}
    options = ["--allocations", "--noheader", "--parsable2", "--format=JobID,State"]
    lines = _call("sacct", *options, f"--jobs={','.join(job_ids)}").stdout.splitlines()
    states = [state(*line.split("|")) for line in lines if line.count("|") == 1]
    return {found.job_id: found for found in states if found.job_id and found.ended}


def _call(*command: str) -> subprocess.CompletedProcess[str]:
    # An enclosing job's variables would resize our steps, and a user's defaults filter our queries.
    kept = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")
    inherited = ("SLURM_", "SRUN_", "SQUEUE_", "SCANCEL_")
    env = {k: v for k, v in os.environ.items() if k in kept or not k.startswith(inherited)}
    try:
        return subprocess.run(command, capture_output=True, text=True, env=env, check=False)
    except FileNotFoundError:
        return subprocess.CompletedProcess(command, 127, "", f"{command[0]} is not on PATH")
