"""Horovod, with its Gloo controller. The ranks exist already, so it needs no horovodrun or ssh."""

import os
import threading

import horovod.torch as hvd
from horovod.runner.http.http_server import RendezvousHandler, RendezvousHTTPServer
from torch import nn

from ddlbench.errors import Unavailable
from ddlbench.implementations.pytorch import PyTorch
from ddlbench.implementations.world import PATIENCE, World


class Horovod(PyTorch):
    def wrap(self) -> nn.Module:
        if not hvd.is_initialized():
            _start(self.setup.world)
        self.optimizer = hvd.DistributedOptimizer(self.optimizer, self.module.named_parameters())
        return self.module

    def share_buffers(self) -> None:
        hvd.broadcast_parameters(dict(self.module.named_buffers()), root_rank=0)


def require_nccl() -> None:
    if not hvd.nccl_built():
        raise Unavailable("this Horovod has no NCCL; build it with build_horovod.py --nccl")


def _start(world: World) -> None:
    if world.device.type == "cuda":
        require_nccl()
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
    hvd.init()
    if (hvd.rank(), hvd.size()) != (world.rank, world.size):
        raise RuntimeError(f"Horovod has {hvd.size()} ranks, not the {world.size} asked for")
