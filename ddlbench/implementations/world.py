"""The ranks of one run, as a trainer sees them."""

import json
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, Self

import torch
import torch.distributed as dist

from ddlbench.core.errors import MPI_ADVICE, Unavailable

#: How long a rank waits for its peers. It is the supervisor that notices a dead or stuck one.
PATIENCE = timedelta(days=1)
#: torch's store refuses a value of more than 8 MiB.
_BLOCK_BYTES = 2**22
#: NCCL chooses its algorithm by the size of a message, and connects each algorithm at first use.
_NCCL_FIRST_ELEMENTS = (1, 2**22)


@dataclass
class World:
    rank: int
    size: int
    #: The number of this rank's node.
    node: int
    #: This rank's IP address. It is the loopback address if the run has one node.
    address: str
    #: The network interface that has that address.
    interface: str
    #: This process's devices. Only torchgpipe has more than one.
    devices: list[torch.device]
    #: The torch.distributed store through which the ranks met. Rank 0 serves it.
    store: Any
    backend: str = "gloo"
    _gathers: int = 0

    @property
    def device(self) -> torch.device:
        return self.devices[0]

    def alone(self) -> Self:
        """A world in which this rank, with its devices, is the only one."""
        return replace(self, rank=0, size=1, store=dist.HashStore())

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, on every rank.

        It is meant for small JSON values outside the timed window. It goes through the store, so
        that it needs no framework.
        """
        self._gathers += 1
        key = f"gather/{self._gathers}"
        self.store.set(f"{key}/{self.rank}", json.dumps(value))
        if self.rank == 0:
            values = [json.loads(self.store.get(f"{key}/{rank}")) for rank in range(self.size)]
            self.store.set(key, json.dumps(values))
        return json.loads(self.store.get(key))

    def send(self, content: bytes, receiver: int) -> None:
        """For larger messages outside the timed window. The store holds one block at a time."""
        key = f"message/{self.rank}/{receiver}"
        blocks = [content[at : at + _BLOCK_BYTES] for at in range(0, len(content), _BLOCK_BYTES)]
        for block in [*blocks, b""]:
            self.store.set(key, block)
            self.store.wait([f"{key}/taken"])
            self.store.delete_key(f"{key}/taken")

    def receive(self, sender: int) -> bytes:
        key = f"message/{sender}/{self.rank}"
        blocks: list[bytes] = []
        while not blocks or blocks[-1]:
            blocks.append(self.store.get(key))
            self.store.delete_key(key)
            self.store.set(f"{key}/taken", "")
        return b"".join(blocks)

    def barrier(self) -> None:
        """Wait until every rank has got this far."""
        self.gather(None)

    def leave(self) -> None:
        """Wait until this rank may exit. Rank 0 serves the store, so it has to go last."""
        self.barrier()
        if self.rank > 0:
            self.store.set(f"left/{self.rank}", "")
        elif self.size > 1:
            self.store.wait([f"left/{rank}" for rank in range(1, self.size)])

    def start_torch_distributed(self) -> None:
        if dist.is_initialized():
            return
        if not dist.is_backend_available(self.backend):
            raise Unavailable(f"this torch was built without {self.backend}")
        # Passing `device_id` would make NCCL run all transfers of a group one after the other.
        if self.backend == "mpi":
            dist.init_process_group("mpi")  # MPI finds its peers by itself.
        else:
            store = dist.PrefixStore("torch", self.store)
            dist.init_process_group(
                self.backend, store=store, rank=self.rank, world_size=self.size, timeout=PATIENCE
            )
        self.expect("torch", dist.get_rank(), dist.get_world_size())

    def expect(self, framework: str, rank: int, size: int) -> None:
        """Check that a framework sees the same ranks as we do.

        Without a process manager, each MPI rank would believe that it is alone.
        """
        if (rank, size) == (self.rank, self.size):
            return
        message = f"{framework} has {size} ranks, not the {self.size} asked for"
        if self.backend == "mpi":
            message += f"; {MPI_ADVICE}"
        raise RuntimeError(message)

    def first_messages(self) -> list[torch.Tensor]:
        """What to all-reduce before the clock starts, so that the backend connects its ranks."""
        sizes = _NCCL_FIRST_ELEMENTS if self.backend == "nccl" else (1,)
        return [torch.zeros(size, device=self.device) for size in sizes]

    def connect(self, group: dist.ProcessGroup | None = None) -> None:
        """Use a group's collectives once. All of its ranks must call this together.

        NCCL creates a communicator at its first use, which takes up to seconds. DDP's constructor
        does that before the clock starts, so the other trainers have to do it too.
        """
        messages = self.first_messages()
        for message in messages:
            dist.all_reduce(message, group=group)
        # A broadcast always takes the ring, as all-gather and reduce-scatter usually do.
        dist.broadcast(messages[0], group=group, group_src=0)

    def greet(self, peer: int, downstream: dist.ProcessGroup, upstream: dist.ProcessGroup) -> None:
        """A message goes from the earlier of the two ranks to the later one, and back."""
        message = torch.zeros(1, device=self.device)
        if self.rank < peer:
            dist.send(message, peer, downstream)
            dist.recv(message, peer, upstream)
        else:
            dist.recv(message, peer, downstream)
            dist.send(message, peer, upstream)

    def round_trip(self, message: torch.Tensor, buffer: torch.Tensor, peer: int) -> None:
        """Send a message from rank 0 to `peer` and back, into `buffer`. Other ranks do nothing."""
        if self.rank == 0:
            dist.send(message, peer)
            dist.recv(buffer, peer)
        elif self.rank == peer:
            dist.recv(buffer, 0)
            dist.send(buffer, 0)

    def group(self, parts: list[list[int]], backend: str | None = None) -> Any:
        """Make a process group of each of these disjoint lists of ranks, and return this rank's.

        All ranks must call this together.
        """
        group, _ = dist.new_subgroups_by_enumeration(parts, timeout=PATIENCE, backend=backend)
        return group
