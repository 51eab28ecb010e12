"""Horovod. The ranks exist already, so it needs no horovodrun or ssh."""

import os
import threading
from typing import Any

import horovod.torch as hvd
from horovod.runner.http.http_server import RendezvousHandler, RendezvousHTTPServer
from torch import Tensor, nn

from ddlbench.core.errors import Unavailable
from ddlbench.implementations.distributed import Collectives
from ddlbench.implementations.pytorch import PyTorch
from ddlbench.implementations.world import PATIENCE, World


class InMemoryOrder(hvd.Compression.none):
    """Horovod takes only contiguous tensors. A channels-last one is that, with its axes turned."""

    @staticmethod
    def compress(tensor: Tensor) -> tuple[Tensor, bool]:
        is_turned = tensor.dim() == 4 and not tensor.is_contiguous()
        return tensor.permute(0, 2, 3, 1) if is_turned else tensor, is_turned

    @staticmethod
    def decompress(tensor: Tensor, is_turned: bool) -> Tensor:
        return tensor.permute(0, 3, 1, 2) if is_turned else tensor


class Horovod(PyTorch):
    optimizer: Any

    def wrap(self) -> nn.Module:
        if not hvd.is_initialized():
            _start(self.setup.world)
        named, plain = super().wrap().named_parameters(), self.optimizer
        self.optimizer = hvd.DistributedOptimizer(plain, named, InMemoryOrder, len(self.rows))
        # Horovod builds a new optimiser from the groups alone.
        self.optimizer.state = plain.state
        self.optimizer._step_supports_amp_scaling = self.setup.is_fused
        return self.module

    def update(self, lr: float) -> None:
        self.optimizer.synchronize()  # first, or each rank would judge an overflow alone
        with self.optimizer.skip_synchronize():
            super().update(lr)

    def share_buffers(self) -> None:
        hvd.broadcast_parameters(dict(self.module.named_buffers()), root_rank=0)

    @staticmethod
    def collectives(world: World) -> Collectives:
        """Horovod has no point-to-point."""
        _start(world)
        return {
            "all-reduce": lambda x, _: hvd.allreduce_(x, op=hvd.Sum),
            "all-gather": lambda x, _: hvd.allgather(x),
            "reduce-scatter": lambda x, _: hvd.reducescatter(x, op=hvd.Sum),
            "broadcast": lambda x, _: hvd.broadcast_(x, 0),
        }


def require_nccl() -> None:
    if not hvd.nccl_built():
        raise Unavailable("this Horovod has no NCCL; build it with build_horovod.py --nccl")


def _start(world: World) -> None:
    if world.device.type == "cuda":
        require_nccl()
    if world.backend != "mpi":
        _meet_over_gloo(world)
    elif hvd.mpi_built():
        os.environ.update(HOROVOD_CONTROLLER="mpi", HOROVOD_CPU_OPERATIONS="mpi")
    else:
        raise Unavailable("this Horovod has no MPI; build it with build_horovod.py --mpi")
    hvd.init()
    world.expect("Horovod", hvd.rank(), hvd.size())


def _meet_over_gloo(world: World) -> None:
    port = None
    if world.rank == 0:
        # Horovod's own RendezvousServer would listen on every address.
        server = RendezvousHTTPServer((world.address, 0), RendezvousHandler, verbose=False)
        server.socket.listen(max(world.size, 128))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        port = server.server_port
    nodes, addresses, ports = zip(*world.gather([world.node, world.address, port]), strict=True)
    local_rank = nodes[: world.rank].count(world.node)
    cross = [node for node in sorted(set(nodes)) if nodes.count(node) > local_rank]
    settings = {
        "RANK": world.rank,
        "SIZE": world.size,
        "LOCAL_RANK": local_rank,
        "LOCAL_SIZE": nodes.count(world.node),
        "CROSS_RANK": cross.index(world.node),
        "CROSS_SIZE": len(cross),
        "HOSTNAME": f"node{world.node}",
        "CONTROLLER": "gloo",
        "CPU_OPERATIONS": "gloo",
        "GLOO_RENDEZVOUS_ADDR": addresses[0],
        "GLOO_RENDEZVOUS_PORT": ports[0],
        "GLOO_IFACE": world.interface,
        "GLOO_TIMEOUT_SECONDS": round(PATIENCE.total_seconds()),
    }
    os.environ.update({f"HOROVOD_{name}": str(value) for name, value in settings.items()})
