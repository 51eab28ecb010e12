"""This machine as a scheduler: a job is its script, run by bash in a session of its own."""

import contextlib
import os
import signal
import subprocess
from pathlib import Path

import psutil

from ddlbench.launch.launcher import OpenJob
from ddlbench.launch.scheduler import State


class Local:
    poll_seconds = 0.1

    def __init__(self) -> None:
        self._children: dict[str, subprocess.Popen] = {}

    def submit(self, script: Path, token: str, after: list[str]) -> str:
        """`after` is empty, since only one job runs at a time."""
        with script.with_suffix(".log").open("a") as log:
            child = self._children[token] = subprocess.Popen(
                ["bash", str(script), token],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        return str(child.pid)

    def states(self, jobs: list[OpenJob]) -> list[State]:
        pids = [self._find(job.token) for job in jobs]
        return [
            State(str(pid), "running") if pid else State(job.job_id, "ended", "failed")
            for job, pid in zip(jobs, pids, strict=True)
        ]

    def cancel(self, jobs: list[OpenJob]) -> None:
        for job in jobs:
            if pid := self._find(job.token):
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(pid, signal.SIGTERM)

    def _find(self, token: str) -> int | None:
        if child := self._children.get(token):
            return child.pid if child.poll() is None else None
        # Another driver's job. Its token is on its command line, so a reused pid cannot mislead.
        for process in psutil.process_iter(["cmdline"]):
            if (process.info["cmdline"] or [])[::2] == ["bash", token]:
                return process.pid
        return None
