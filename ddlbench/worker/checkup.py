"""The doctor's questions, asked on the compute nodes."""

import importlib
import os
import socket
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from ddlbench.core import records
from ddlbench.core.errors import Unavailable, one_line
from ddlbench.core.tasks import DoctorTask, Task
from ddlbench.implementations.world import World
from ddlbench.worker import staging
from ddlbench.worker.session import Session
from ddlbench.worker.training import trainer_class


def run(session: Session[DoctorTask]) -> None:
    examine(session.task, session.rank, session.logs)
    session.finish({"all_reduce": all_reduce(session.join())})


def examine(spec: Task, rank: int, logs: Path) -> None:
    """What one rank can find out alone. It is written first, as meeting the others may hang."""
    missing = {}
    for name in spec.implementations:
        try:
            trainer_class(name)
            if name == "horovod" and spec.config.device == "cuda":
                importlib.import_module("ddlbench.implementations.horovod").require_nccl()
        except Unavailable as error:
            missing[name] = str(error)
    try:
        torchvision = importlib.import_module("torchvision").__version__
    except Exception as error:  # one built for another torch fails in many ways
        torchvision, missing["torchvision"] = None, one_line(error)
    try:
        scratch = spec.scratch and os.access(staging.folder(spec.scratch).parent, os.W_OK)
    except Unavailable:
        scratch = False
    findings = {
        "host": os.environ.get("SLURMD_NODENAME") or socket.gethostname(),
        "python": sys.executable,
        "torch": torch.__version__,
        "torchvision": torchvision,
        "built_for_gpus": bool(torch.version.cuda or torch.version.hip),
        "gpus": [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())],
        "missing": missing,
        "data": os.access(spec.data_dir, os.R_OK | os.X_OK),
        "scratch": scratch,
    }
    records.write(logs / f"findings{rank}.json", findings)


def all_reduce(world: World) -> str:
    world.start_torch_distributed()
    total = torch.full([1024], world.rank + 1.0, device=world.device)
    dist.all_reduce(total)
    if not total.eq(world.size * (world.size + 1) / 2).all():
        raise RuntimeError("the all-reduce gave a wrong sum")
    return world.backend + f" over {world.interface}" * (world.backend == "gloo")
