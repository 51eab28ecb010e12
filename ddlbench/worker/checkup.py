"""The doctor's checks that have to run on the compute nodes. launch/doctor.py explains the
findings to the user."""

import importlib
import os
import sys

import torch
import torch.distributed as dist

from ddlbench.core import records
from ddlbench.core.errors import Unavailable, one_line
from ddlbench.core.outcomes import NodeFindings, Outcome
from ddlbench.core.tasks import DoctorTask
from ddlbench.implementations.base import trainer_class
from ddlbench.implementations.world import World
from ddlbench.worker import bandwidth, position, staging
from ddlbench.worker.session import Session


def run(session: Session[DoctorTask]) -> None:
    # Each rank writes its own findings first, because meeting the other ranks may hang.
    records.write(session.logs / f"findings{session.rank}.json", _examine_node(session.task))
    world = session.join()
    outcome = Outcome(all_reduce=_try_all_reduce(world))
    if session.task.resources.nodes > 1:
        outcome["link"] = bandwidth.measure(world)
    session.finish(outcome)


def _examine_node(task: DoctorTask) -> NodeFindings:
    missing = _missing_implementations(task)
    try:
        torchvision_version = importlib.import_module("torchvision").__version__
    except Exception as error:
        # A torchvision that was built for another torch can fail in many ways.
        torchvision_version = None
        missing["torchvision"] = one_line(error)
    return NodeFindings(
        host=position.node_name(),
        python=sys.executable,
        torch=torch.__version__,
        torchvision=torchvision_version,
        built_for_gpus=bool(torch.version.cuda or torch.version.hip),
        rocm=torch.version.hip,
        gpus=[torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())],
        rdma_adapters=rdma_adapters(),
        missing=missing,
        data=os.access(task.data_dir, os.R_OK | os.X_OK),
        scratch=_is_writable(task.scratch) if task.scratch else None,
    )


def rdma_adapters() -> list[str]:
    """Those with an active InfiniBand, RoCE or EFA port, and Slingshot's, which have no ports."""
    slingshot = [adapter.name for adapter in bandwidth.SYSTEM_DEVICES.glob("cxi/cxi*")]
    return sorted([*bandwidth.nominal_rates(interfaces=[]), *slingshot])


def _missing_implementations(task: DoctorTask) -> dict[str, str]:
    """The reason, by the name of each implementation that cannot run here."""
    missing = {}
    for name in task.implementations:
        try:
            trainer = trainer_class(name)
            # A library that imports may still have been built for the CPU alone. The module of
            # its trainer then has a function that checks the build.
            require_nccl = getattr(sys.modules[trainer.__module__], "require_nccl", None)
            if require_nccl and task.config.device == "cuda":
                require_nccl()
        except Unavailable as error:
            missing[name] = str(error)
    return missing


def _is_writable(scratch: str) -> bool:
    try:
        return os.access(staging.folder(scratch).parent, os.W_OK)
    except Unavailable:
        return False


def _try_all_reduce(world: World) -> str:
    """Check one all-reduce, and say what carried it."""
    world.start_torch_distributed()
    total = torch.full([1024], world.rank + 1.0, device=world.device)
    dist.all_reduce(total)
    expected = sum(range(1, world.size + 1))
    if not total.eq(expected).all():
        raise RuntimeError("the all-reduce gave a wrong sum")
    if world.backend == "gloo":
        return f"gloo over {world.interface}"
    return world.backend
