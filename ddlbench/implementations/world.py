"""The ranks of one run, as a trainer sees them."""

import json
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, Self

import torch
import torch.distributed as dist

from ddlbench.core.errors import Unavailable

#: How long a rank waits for its peers. It is the supervisor that notices a dead or stuck one.
PATIENCE = timedelta(days=1)


@dataclass
class World:
    rank: int
    size: int
    node: int
    address: str  # this rank's own; loopback if the run has one node
    interface: str  # the network interface that has that address
    devices: list[torch.device]  # this process's; more than one only for torchgpipe
    store: Any
    backend: str = "gloo"
    _rounds: int = 0

    @property
    def device(self) -> torch.device:
        return self.devices[0]

    def alone(self) -> Self:
        """A world in which this rank, with its devices, is the only one."""
        return replace(self, rank=0, size=1, store=dist.HashStore())

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, on every rank; so also a barrier. It is for small JSON values outside
        the timed window, and goes through the store so as to need no framework."""
        self._rounds += 1
        key = f"gather/{self._rounds}"
        self.store.set(f"{key}/{self.rank}", json.dumps(value))
        if self.rank == 0:
            values = [json.loads(self.store.get(f"{key}/{rank}")) for rank in range(self.size)]
            self.store.set(key, json.dumps(values))
        return json.loads(self.store.get(key))

    def leave(self) -> None:
        """Rank 0 holds the store, so it goes last."""
        self.gather(None)
        if self.rank:
            self.store.set(f"left/{self.rank}", "")
        elif self.size > 1:
            self.store.wait([f"left/{rank}" for rank in range(1, self.size)])

    def start_torch_distributed(self) -> None:
        if dist.is_initialized():
            return
        if not dist.is_backend_available(self.backend):
            raise Unavailable(f"this torch was built without {self.backend}")
        if self.backend == "mpi":  # it finds its own peers
            dist.init_process_group("mpi")
        else:
            store = dist.PrefixStore("torch", self.store)
            dist.init_process_group(
                self.backend, store=store, rank=self.rank, world_size=self.size, timeout=PATIENCE
            )
        self.expect("torch", dist.get_rank(), dist.get_world_size())

    def expect(self, framework: str, rank: int, size: int) -> None:
        """Without a process manager, each MPI rank would believe that it is alone."""
        if (rank, size) != (self.rank, self.size):
            hint = "; add --mpi=pmix to the site's srun_options" * (self.backend == "mpi")
            raise RuntimeError(f"{framework} has {size} ranks, not the {self.size} asked for{hint}")

    def round_trip(self, message: torch.Tensor, room: torch.Tensor, peer: int) -> None:
        """From rank 0 to `peer` and back, arriving in `room`. Other ranks do nothing."""
        if self.rank == 0:
            dist.send(message, peer)
            dist.recv(room, peer)
        elif self.rank == peer:
            dist.recv(room, 0)
            dist.send(room, 0)

    def group(self, parts: list[list[int]]) -> Any:
        """Of disjoint groups of ranks, the one that holds this rank. All ranks must call this."""
        return dist.new_subgroups_by_enumeration(parts, timeout=PATIENCE)[0]
