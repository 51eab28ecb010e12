"""Runs planned tasks on the stand-in for CUDA, under its watch. cuda_cases.py starts this program.

It reads one case from each line of its input, and answers with a line when that case has ended.

As in a study, each task gets new ranks, which call the task's own runner. They are forked, so that
torch and the frameworks are imported only once. Each leaves its findings in the case's log folder.
"""

import faulthandler
import gc
import importlib
import json
import multiprocessing
import os
import sys
import time
import traceback
from contextlib import nullcontext, suppress
from multiprocessing.connection import wait
from pathlib import Path

import cuda_patches
import torch
from cuda_stand_in.watch import Watch

from ddlbench.core import records
from ddlbench.core.errors import Unavailable
from ddlbench.core.tasks import ModelTask, load_task
from ddlbench.implementations.base import trainer_class
from ddlbench.implementations.descriptions import IMPLEMENTATIONS
from ddlbench.worker import position, ranklogs
from ddlbench.worker.session import Session
from ddlbench.workloads.workload import Workload

#: A task takes a few seconds. One that takes this long has deadlocked.
DEADLOCK_SECONDS = 120


class WatchedSession(Session):
    """The findings are those up to the result. The verification that follows is not timed."""

    watch = Watch()

    def finish(self, figures):
        super().finish(figures)
        records.write(self.logs / f"watch{self.rank}.json", self.watch.findings())


def be_a_rank(rank, folder, logs, patch):
    os.environ[position.RANK_VARIABLE] = str(rank)
    ranklogs.redirect(logs, rank)
    faulthandler.dump_traceback_later(DEADLOCK_SECONDS, exit=True)
    task = load_task(folder)
    os.chdir(folder.parents[1])
    session = WatchedSession(task, folder, logs, rank)
    # Like a real rank, it does not exit normally. After an error, that could wait for its loaders.
    try:
        with session.watch, getattr(cuda_patches, patch)() if patch else nullcontext():
            task.load_runner()(session)
        session.world.leave()
    except BaseException:
        traceback.print_exc()
        sys.stderr.flush()
        os._exit(1)
    os._exit(0)


def run_case(folder, logs, patch):
    """If a rank fails, the others are stopped, as they would wait for it for ever."""
    logs.mkdir(parents=True)
    records.write(folder / "started.json", {"started_at": time.time()})
    context = multiprocessing.get_context("fork")
    running = {}
    for rank in range(load_task(folder).processes):
        process = context.Process(target=be_a_rank, args=(rank, folder, logs, patch))
        process.start()
        running[process.sentinel] = process
    while running:
        ended = running.pop(wait(running)[0])
        ended.join()
        if ended.exitcode != 0:
            for process in running.values():
                process.kill()


def import_everything():
    for name in IMPLEMENTATIONS.keys() - {"horovod", "tensorflow"}:
        with suppress(Unavailable):
            trainer_class(name)
    importlib.import_module("ddlbench.worker.resumable")
    importlib.import_module("ddlbench.worker.runs")
    torch.optim.SGD([torch.zeros(1)])  # The first optimiser imports much more of torch.
    if "deepspeed" in sys.modules:
        importlib.import_module("torch._inductor.compile_fx")  # Its engine does, as it starts.
    gc.freeze()


def main():
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Whatever a library prints must not be taken for an answer.
    torch.set_num_threads(1)
    import_everything()
    for line in sys.stdin:
        case = json.loads(line)
        task = load_task(Path(case["folder"]))
        if isinstance(task, ModelTask) and task.model.library:
            Workload(task.model, task.data).skeleton()  # Building it imports much of its library.
        run_case(Path(case["folder"]), Path(case["logs"]), case["patch"])
        answers.write("ended\n")


if __name__ == "__main__":
    main()
