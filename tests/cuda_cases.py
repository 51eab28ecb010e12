"""Planning studies for GPUs as a user's would be, and running their tasks on the stand-in."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import cuda_stand_in
import torch
from helpers import write_study

from ddlbench import Study
from ddlbench.app import workflow
from ddlbench.core import records, verdicts
from ddlbench.core.tasks import ProfileTask, Task

DEVICES = 8


@dataclass
class Case:
    """One attempt at a task. `patch` names a function of cuda_patches.py."""

    study: Path
    task: Task
    patch: str | None = None

    @property
    def folder(self):
        return self.study / self.task.path

    @property
    def logs(self):
        return self.folder / "logs" / (self.patch or "unpatched")

    @property
    def output(self):
        return "\n".join(log.read_text() for log in sorted(self.logs.glob("rank*.log")))

    @property
    def result(self):
        result = records.read(self.folder / "result.json")
        assert result and result["status"] == "ok", result or self.output
        return result

    @property
    def verdict(self):
        verdict = verdicts.read(self.study, self.task, self.result)
        assert verdict, self.output
        return verdict

    @property
    def weights(self):
        assert self.result
        return torch.load(self.folder / "weights.pt")

    @property
    def findings(self):
        """What the watch has seen on each rank."""
        by_rank = [records.read(file) for file in self.logs.glob("watch*.json")]
        assert len(by_rank) == self.task.processes, self.output
        return by_rank

    @property
    def faults(self):
        assert all(rank["starts"] for rank in self.findings), "the clock never ran"
        return sorted({fault for rank in self.findings for fault in rank["faults"]})


def plan(folder, **keys):
    """The tasks of a study on one machine with eight GPUs, in an order in which they can run."""
    site = write_study(folder.with_suffix(".yaml"), scheduler="local", gpus_per_node=DEVICES)
    common = {"site": str(site), "device": "cuda", "threads": 1, "repeats": 1, "breakdown": False}
    planned = workflow.prepare(Study(**common | keys), folder)
    tasks = [task for task in planned.tasks if task.config.id not in planned.unsupported]
    return sorted(tasks, key=lambda task: not isinstance(task, ProfileTask))


@contextmanager
def runner(stand_in):
    """Gives a function that runs a case to its end, and returns it."""
    # With this, torch counts the devices without starting CUDA, which would spoil it for the ranks.
    forkable = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1", "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(
        [sys.executable, Path(__file__).with_name("cuda_ranks.py")],
        env=cuda_stand_in.environment(stand_in, DEVICES) | forkable,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as parent:

        def run(case):
            order = {"folder": str(case.folder), "logs": str(case.logs), "patch": case.patch}
            print(json.dumps(order), file=parent.stdin, flush=True)
            assert parent.stdout.readline() == "ended\n"
            return case

        try:
            yield run
        finally:
            with suppress(ProcessLookupError):
                os.killpg(parent.pid, signal.SIGKILL)
