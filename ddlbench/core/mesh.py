"""Which ranks hold which samples, pipeline stage, shard and tensor slice."""

import math
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Self


def split(samples: range, parts: int) -> list[range]:
    """Consecutive parts whose sizes differ by at most one. The larger ones come first."""
    size, remainder = divmod(len(samples), parts)
    edges = [part * size + min(part, remainder) for part in range(parts + 1)]
    return [samples[start:stop] for start, stop in pairwise(edges)]


def chunk(samples: range, parts: int) -> list[range]:
    """The parts that `torch.chunk` makes. All but the last have one size, so there may be fewer."""
    size = math.ceil(len(samples) / parts)
    return [samples[start : start + size] for start in range(0, len(samples), size)]


def even_share(workers: int, node_capacity: int) -> int:
    """The workers per node that fill the fewest nodes as evenly as possible."""
    nodes = math.ceil(workers / max(node_capacity, 1))
    return math.ceil(workers / nodes)


@dataclass(frozen=True)
class Share:
    """What one rank needs of each global batch: its replica's part of every micro-batch."""

    replica: int = 0
    replicas: int = 1
    microbatches: int = 1
    inputs: bool = True
    labels: bool = True

    def samples(self, global_batch: int) -> list[range]:
        """For each micro-batch, the places of this rank's samples in the global batch."""
        microbatches = split(range(global_batch), self.microbatches)
        return [split(microbatch, self.replicas)[self.replica] for microbatch in microbatches]

    # Plug-ins may use this under its released name.
    pieces = samples


@dataclass(frozen=True, kw_only=True)
class Position:
    """Where one rank stands in a mesh."""

    stage: int
    replica: int
    shard: int
    tensor_slice: int


@dataclass(frozen=True)
class Mesh:
    """An arrangement of ranks. Without a pipeline, there is one stage that has all the replicas.

    Stages take consecutive ranks, and so do the replicas within a stage and the tensor slices
    within a replica. This is layout 2-1 with `tensor=2`:

        rank           0  1  2  3  4  5
        stage          0  0  0  0  1  1
        replica        0  0  1  1  0  0
        tensor slice   0  1  0  1  0  1
    """

    #: How many replicas each stage has. Each replica gets different samples.
    replicas: list[int]
    #: The first layer of each stage after the first.
    cuts: list[int] = field(default_factory=list)
    #: How many consecutive replicas share one copy of the sharded state, as in FSDP and ZeRO.
    shards: int = 1
    #: How many ranks make up one replica. They get the same samples, and each holds a slice of
    #: the weights.
    tensor: int = 1
    #: How many parts of the model each stage has, under an interleaved schedule. `cuts` then lies
    #: between those parts, which go to the stages in turn.
    chunks: int = 1

    @classmethod
    def from_layout(cls, name: str, cuts: list[int]) -> Self:
        """The mesh of a result's `layout` and `cuts`."""
        return cls([int(count) for count in name.split("-")], cuts)

    @property
    def name(self) -> str:
        """Its layout, as in 3-1."""
        return "-".join(map(str, self.replicas))

    @property
    def stages(self) -> int:
        return len(self.replicas)

    @property
    def size(self) -> int:
        return sum(self.replicas) * self.tensor

    def ranks(self, stage: int) -> range:
        edges = [0, *accumulate(self.replicas)]
        return range(edges[stage] * self.tensor, edges[stage + 1] * self.tensor)

    def position(self, rank: int) -> Position:
        stage = next(stage for stage in range(self.stages) if rank in self.ranks(stage))
        replica, tensor_slice = divmod(rank - self.ranks(stage).start, self.tensor)
        return Position(
            stage=stage, replica=replica, shard=replica % self.shards, tensor_slice=tensor_slice
        )

    def place(self, rank: int) -> tuple[int, int]:
        """The stage and the replica of a rank."""
        position = self.position(rank)
        return position.stage, position.replica

    def share(self, rank: int, microbatches: int = 1) -> Share:
        """Only the first stage reads inputs, and only the last one reads labels."""
        position = self.position(rank)
        return Share(
            replica=position.replica,
            replicas=self.replicas[position.stage],
            microbatches=microbatches,
            inputs=position.stage == 0,
            labels=position.stage == self.stages - 1,
        )

    def replica_groups(self) -> list[list[int]]:
        """The ranks that train the same weights on different samples, and sum their gradients."""
        return [
            list(self.ranks(stage)[tensor_slice :: self.tensor])
            for stage in range(self.stages)
            for tensor_slice in range(self.tensor)
        ]

    def tensor_groups(self) -> list[list[int]]:
        """The ranks of each replica."""
        firsts = range(0, self.size, self.tensor)
        return [list(range(first, first + self.tensor)) for first in firsts]

    def layers(self, stage: int, layer_count: int) -> range:
        edges = [0, *self.cuts, layer_count]
        return range(edges[stage], edges[stage + 1])

    def routes(self, rank: int, other_stage: int, microbatch: int) -> list[tuple[int, slice]]:
        """The ranks of another stage that share samples with this rank, in a micro-batch of this
        size, and where those samples lie in this rank's own tensor.

        Both sides list their routes in the order of the samples, so blocking transfers cannot
        wait for each other.
        """
        position = self.position(rank)
        held = split(range(microbatch), self.replicas[position.stage])[position.replica]
        peers = self.ranks(other_stage)[position.tensor_slice :: self.tensor]
        routes = []
        for peer, theirs in zip(peers, split(range(microbatch), len(peers)), strict=True):
            start, stop = max(held.start, theirs.start), min(held.stop, theirs.stop)
            if start < stop:
                routes.append((peer, slice(start - held.start, stop - held.start)))
        return routes
