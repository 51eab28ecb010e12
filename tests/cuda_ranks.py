"""Runs planned tasks on the stand-in for CUDA, under its watch. cuda_cases.py starts it as:

    python cuda_ranks.py CASES.json

As in a study, each task gets new ranks, which call the task's own runner. They are forked, so that
torch and the frameworks are imported only once. Each leaves its findings in the case's log folder.
"""

import faulthandler
import gc
import json
import multiprocessing
import os
import sys
import time
from contextlib import nullcontext
from multiprocessing.connection import wait
from pathlib import Path

import cuda_patches
import torch
from cuda_stand_in.watch import Watch

from ddlbench.core import records
from ddlbench.core.tasks import load_task
from ddlbench.implementations.base import trainer_class
from ddlbench.worker import position, ranklogs
from ddlbench.worker.session import Session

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
    with session.watch, getattr(cuda_patches, patch)() if patch else nullcontext():
        task.load_runner()(session)
    session.world.leave()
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


def main(cases_file):
    cases = json.loads(Path(cases_file).read_text())
    torch.set_num_threads(1)
    for case in cases:
        trainer_class(load_task(Path(case["folder"])).config.implementation)
    torch.optim.SGD([torch.zeros(1)])  # The first optimiser imports much more of torch.
    gc.freeze()
    for case in cases:
        began = time.time()
        run_case(Path(case["folder"]), Path(case["logs"]), case["patch"])
        print(f"{time.time() - began:.1f} s  {case['name']}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
