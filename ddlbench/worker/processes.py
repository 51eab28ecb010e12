"""Starting and stopping the processes of a task's ranks. Standard library only."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

from ddlbench.core import records
from ddlbench.core.tasks import Task
from ddlbench.worker import position

#: The variables by which a job, or a step around us, would impose its shape on our own steps.
_INHERITED_SHAPE = re.compile(
    rf"{position.RANK_VARIABLE}|SRUN_CPUS_PER_TASK"
    r"|SLURM_(NTASKS.*|NPROCS|\w+_PER_TASK|DIST\w+|\w+_BIND.*|GPUS|CPUS_PER_GPU)"
)
#: How long srun gets to end its ranks before it is killed.
_SRUN_GRACE_SECONDS = 10


class RankProcesses:
    """The processes of one attempt at a task: one srun, or else one process for each rank."""

    def __init__(self, task: Task, task_folder: Path, python: list[str]) -> None:
        self.task = task
        self.task_folder = task_folder
        self.python = python
        self.uses_srun = python[0] == "srun"
        self.logs = task_folder / "logs" / f"attempt{records.attempts(task_folder) + 1}"
        self._processes: list[subprocess.Popen] = []

    def start(self) -> None:
        environment = _rank_environment(self.task)
        if self.uses_srun:
            if self.task.resources.nodes > 1:
                environment[position.NODES_VARIABLE] = _node_addresses()
            self._start_process(environment, stdin=subprocess.DEVNULL)
            return
        for rank in range(self.task.processes):
            # Nothing is written to the pipe. It closes if we die, and the rank then ends itself.
            self._start_process(
                environment | {position.RANK_VARIABLE: str(rank)}, stdin=subprocess.PIPE
            )

    def exit_statuses(self) -> list[int | None]:
        """None for a process that still runs, and minus the signal for one that was killed."""
        return [process.poll() for process in self._processes]

    def ask_for_stacks(self) -> None:
        """Make every rank write its stack to its log. srun passes the signal on."""
        for process in self._processes:
            process.send_signal(signal.SIGUSR1)

    def stop(self) -> None:
        """End each process, together with whatever it started."""
        for process in self._processes:
            if self.uses_srun and process.poll() is None:
                # srun has to be asked first, because only it can end its ranks on other nodes.
                process.terminate()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(_SRUN_GRACE_SECONDS)
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def _start_process(self, environment: dict[str, str], stdin: int) -> None:
        worker = sys.argv[0]
        command = [*self.python, worker, "rank", str(self.task_folder), self.logs.name]
        with (self.logs / "launcher.log").open("a") as log:
            process = subprocess.Popen(
                command,
                env=environment,
                stdin=stdin,
                stdout=log,
                stderr=log,
                # Its data loaders are then in its process group, and `stop` can end them all.
                start_new_session=True,
            )
        self._processes.append(process)


def _rank_environment(task: Task) -> dict[str, str]:
    environment = {
        name: value for name, value in os.environ.items() if not _INHERITED_SHAPE.fullmatch(name)
    }
    if "SLURM_STEP_ID" in environment:
        # The driver is itself a step of this job, and holds the cores that our step needs.
        environment["SLURM_OVERLAP"] = "1"
    if scratch := os.path.expandvars(task.scratch or ""):
        binds = _container_binds(scratch)
        environment.update(APPTAINER_BIND=binds, SINGULARITY_BIND=binds)
    threads = str(task.resources.cores_per_process)
    environment.update(OMP_NUM_THREADS=threads, MKL_NUM_THREADS=threads, PYTHONFAULTHANDLER="1")
    return environment


def _container_binds(scratch: str) -> str:
    """What a container should mount: whatever the site asks for, and this node's scratch folder."""
    paths = []
    if site_binds := os.environ.get("APPTAINER_BIND") or os.environ.get("SINGULARITY_BIND"):
        paths.append(site_binds)
    if Path(scratch).is_dir():
        paths.append(scratch)
    return ",".join(paths)


def _node_addresses() -> str:
    """Slurm's names for its nodes need not resolve, so ask for the addresses that Slurm uses."""
    query = ["scontrol", "--oneliner", "show", "node", os.environ["SLURM_JOB_NODELIST"]]
    reply = subprocess.run(query, capture_output=True, text=True, check=False).stdout
    nodes = re.findall(r"NodeName=(\S+).*? NodeAddr=(\S+)", reply)
    return " ".join(f"{name}={address}" for name, address in nodes[:2])
