"""One rank's part in a task: meeting the other ranks, and leaving the result.

Every task's runner takes a `Session`. It calls `join` once it is ready to meet the other ranks,
and `finish` with its figures.
"""

import gc
import os
import time
from pathlib import Path
from typing import Generic, TypeVar, cast

import torch

from ddlbench.core import records, transports
from ddlbench.core.outcomes import Outcome
from ddlbench.core.tasks import DoctorTask, Task
from ddlbench.implementations.world import World
from ddlbench.worker import heartbeat, machine, nccl_log, placement, provenance
from ddlbench.workloads.loaders import Loaders

SomeTask = TypeVar("SomeTask", bound=Task, covariant=True)


class Session(Generic[SomeTask]):
    #: These two are set by `join`. `start` is what is known before the work begins.
    world: World
    start: Outcome
    #: A runner that trains on slow data forks these, before it starts any framework.
    loaders: Loaders | None = None

    def __init__(self, task: SomeTask, task_folder: Path, logs: Path, rank: int) -> None:
        self.task = task
        self._task_folder = task_folder
        #: Where this attempt writes its records. `join` may change it.
        self.folder = task_folder
        self.study = task_folder.parents[1]
        self.logs = logs
        self.rank = rank
        # They are read now, before placement and the frameworks set variables of their own.
        self._variables = machine.variables(os.environ)
        self._nccl_log: Path | None = None

    def join(self) -> World:
        """Meet the other ranks, take devices and cores, and record where the task is running."""
        world = self.world = placement.join(self.task, self.logs)
        heartbeat.beat()
        # The backend does not matter, because Horovod uses NCCL on GPUs with any of them.
        if world.device.type == "cuda" and world.size > 1:
            self._nccl_log = nccl_log.start(
                self.logs,
                self.rank,
                is_rccl=bool(torch.version.hip),
                keep_whole=isinstance(self.task, DoctorTask),
            )
        # Only rank 0 looks. On a network file system, other nodes may not see these files yet.
        self.folder = Path(world.gather(str(records.working_folder(self._task_folder)))[0])
        started = records.read(self.folder / "started.json") if world.rank == 0 else None
        self.start = cast(Outcome, world.gather(started)[0])
        self.start["oversubscribed"] = placement.take_cores(world, self.task)
        self.start.update(provenance.describe(self.task, world, self._variables))
        if world.rank == 0:
            # A task that fails later then has its provenance too.
            records.write(self.folder / "started.json", self.start)
        return world

    def finish(self, figures: Outcome) -> None:
        """Wait for every rank, and write the result. Its status is ok unless `figures` has one."""
        by_rank = self.world.gather(nccl_log.transports(self._nccl_log) if self._nccl_log else [])
        if self.world.rank == 0:
            transport = transports.joined(name for names in by_rank for name in names)
            result = {**self.start, "status": "ok", "reason": None, **figures}
            result["transport"] = transport
            records.write_result(self.folder, result | {"ended_at": time.time()})


def resume_garbage_collection() -> None:
    """Collection is off while torch is imported. What exists by now is never examined again."""
    gc.freeze()
    gc.enable()
