"""Horovod. The ranks exist already, so it needs neither horovodrun nor ssh."""

import os
import threading
from typing import Any

import torch
from torch import Tensor, nn

from ddlbench.core.compression import is_lossy
from ddlbench.core.errors import Unavailable
from ddlbench.implementations.distributed import Collectives
from ddlbench.implementations.pytorch import PyTorch
from ddlbench.implementations.world import PATIENCE, World

#: A build that someone has patched for ROCm is used like any other.
_NOT_FOR_ROCM = "its last release, 0.28.1, cannot be built for GPUs with ROCm 6 or later"

try:
    import horovod.torch as hvd
    from horovod.runner.http.http_server import RendezvousHandler, RendezvousHTTPServer
except ModuleNotFoundError as error:
    # Every torch that ddlbench supports has ROCm 6 or later, if it has ROCm at all.
    if torch.version.hip and error.name == "horovod":
        raise Unavailable(f"horovod is not installed there, and {_NOT_FOR_ROCM}") from None
    raise


class Horovod(PyTorch):
    optimizer: Any

    def wrap(self) -> nn.Module:
        if not hvd.is_initialized():
            _start(self.setup.world)
        for message in self.setup.world.first_messages():
            self.sum_over_replicas(message)  # Horovod too creates its communicator at first use.
        network = super().wrap()
        plain_optimizer = self.optimizer
        self.optimizer = hvd.DistributedOptimizer(
            plain_optimizer,
            named_parameters=network.named_parameters(),
            compression=InFp16 if is_lossy(self.setup.config) else InMemoryOrder,
            backward_passes_per_step=self.share.microbatches,
        )
        # Horovod builds a new optimiser from the parameter groups alone, and so loses these two.
        self.optimizer.state = plain_optimizer.state
        self.optimizer._step_supports_amp_scaling = self.setup.is_fused
        return network

    def update(self, lr: float) -> None:
        unused = self.unused_by_all()
        # The gradients are summed first. Otherwise each rank would judge an overflow by itself.
        self.optimizer.synchronize()
        for parameter in unused:
            parameter.grad = None  # Horovod has filled it with zeros.
        with self.optimizer.skip_synchronize():
            super().update(lr)

    def sum_over_replicas(self, vector: Tensor) -> Tensor:
        # Horovod's own names are numbered, and differ where the ranks have used different weights.
        return hvd.allreduce(vector, name=f"sum of {len(vector)} values", op=hvd.Sum)

    def share_buffers(self) -> None:
        """They travel as bytes, since Horovod knows neither boolean nor complex tensors."""
        for name, buffer in self.module.named_buffers():
            as_bytes = buffer.flatten().contiguous().view(torch.uint8)
            first = hvd.broadcast(as_bytes, root_rank=0, name=f"buffer {name}")
            buffer.data.copy_(first.view(buffer.dtype).view(buffer.shape))

    @staticmethod
    def collectives(world: World) -> Collectives:
        """Horovod has no point-to-point operation, and it allocates its own results."""
        _start(world)
        return {
            "all-reduce": lambda tensor, _: hvd.allreduce_(tensor, op=hvd.Sum),
            "all-gather": lambda tensor, _: hvd.allgather(tensor),
            "reduce-scatter": lambda tensor, _: hvd.reducescatter(tensor, op=hvd.Sum),
            "broadcast": lambda tensor, _: hvd.broadcast_(tensor, root_rank=0),
        }


class InMemoryOrder(hvd.Compression.none):
    """Horovod takes only contiguous tensors. A channels-last one is, once its axes are permuted."""

    @staticmethod
    def compress(tensor: Tensor) -> tuple[Tensor, bool]:
        if tensor.dim() == 4 and not tensor.is_contiguous():
            return tensor.permute(0, 2, 3, 1), True
        return tensor, False

    @staticmethod
    def decompress(tensor: Tensor, is_channels_last: bool) -> Tensor:
        return tensor.permute(0, 3, 1, 2) if is_channels_last else tensor


class InFp16(hvd.Compression.fp16):
    """Horovod's own compression, for gradients that may be channels-last."""

    @staticmethod
    def compress(tensor: Tensor) -> tuple[Tensor, tuple[torch.dtype, bool]]:
        contiguous, is_channels_last = InMemoryOrder.compress(tensor)
        halved, dtype = hvd.Compression.fp16.compress(contiguous)
        return halved, (dtype, is_channels_last)

    @staticmethod
    def decompress(tensor: Tensor, context: tuple[torch.dtype, bool]) -> Tensor:
        dtype, is_channels_last = context
        contiguous = hvd.Compression.fp16.decompress(tensor, dtype)
        return InMemoryOrder.decompress(contiguous, is_channels_last)


def require_nccl() -> None:
    if hvd.nccl_built():
        return
    if torch.version.hip:
        raise Unavailable(f"this Horovod has no RCCL, and {_NOT_FOR_ROCM}")
    raise Unavailable("this Horovod has no NCCL; build it with build_horovod.py --nccl")


def _start(world: World) -> None:
    if world.device.type == "cuda":
        require_nccl()
    if world.backend != "mpi":
        _meet_over_gloo(world)
    elif hvd.mpi_built():
        os.environ.update(HOROVOD_CONTROLLER="mpi", HOROVOD_CPU_OPERATIONS="mpi")
    else:
        raise Unavailable("this Horovod has no MPI; build it with `ddlbench build-horovod --mpi`")
    hvd.init()
    world.expect("Horovod", hvd.rank(), hvd.size())


def _meet_over_gloo(world: World) -> None:
    """Start the rendezvous server and set the variables, as horovodrun would have done."""
    port = _serve_rendezvous(world) if world.rank == 0 else None
    server_address, server_port = world.gather([world.address, port])[0]
    node_of_rank = world.gather(world.node)
    local_rank = node_of_rank[: world.rank].count(world.node)
    # Horovod's "cross" group holds the ranks that have this local rank, one from each such node.
    cross_nodes = [
        node for node in sorted(set(node_of_rank)) if node_of_rank.count(node) > local_rank
    ]
    settings = {
        "RANK": world.rank,
        "SIZE": world.size,
        "LOCAL_RANK": local_rank,
        "LOCAL_SIZE": node_of_rank.count(world.node),
        "CROSS_RANK": cross_nodes.index(world.node),
        "CROSS_SIZE": len(cross_nodes),
        "HOSTNAME": f"node{world.node}",
        "CONTROLLER": "gloo",
        "CPU_OPERATIONS": "gloo",
        "GLOO_RENDEZVOUS_ADDR": server_address,
        "GLOO_RENDEZVOUS_PORT": server_port,
        "GLOO_IFACE": world.interface,
        "GLOO_TIMEOUT_SECONDS": round(PATIENCE.total_seconds()),
    }
    os.environ.update({f"HOROVOD_{name}": str(value) for name, value in settings.items()})


def _serve_rendezvous(world: World) -> int:
    """Returns the port. Horovod's own RendezvousServer would listen on every address."""
    server = RendezvousHTTPServer((world.address, 0), RendezvousHandler, verbose=False)
    server.socket.listen(max(world.size, 128))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server.server_port
