"""Who holds which layers, and which rows of a global batch."""

import math
from dataclasses import dataclass
from itertools import accumulate, pairwise


def split(rows: range, parts: int) -> list[range]:
    """Consecutive pieces whose sizes differ by one at most, the larger first."""
    size, extra = divmod(len(rows), parts)
    edges = [i * size + min(i, extra) for i in range(parts + 1)]
    return [rows[start:stop] for start, stop in pairwise(edges)]


def chunk(rows: range, parts: int) -> list[range]:
    """The pieces of `torch.chunk`: all of one size but the last, so there may be too few."""
    size = -(-len(rows) // parts)
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def even_share(workers: int, room: int) -> int:
    """Workers a node, on the fewest nodes that have room, filled as evenly as can be."""
    return math.ceil(workers / math.ceil(workers / max(room, 1)))


@dataclass(frozen=True)
class Share:
    """What one rank needs of each global batch: its piece of every micro-batch."""

    replica: int = 0
    replicas: int = 1
    microbatches: int = 1
    inputs: bool = True
    labels: bool = True

    def pieces(self, batch: int) -> list[range]:
        whole = split(range(batch), self.microbatches)
        return [split(piece, self.replicas)[self.replica] for piece in whole]


@dataclass(frozen=True)
class Layout:
    """Stages take consecutive ranks: in layout 3-1, ranks 0 to 2 are the first stage."""

    replicas: list[int]
    cuts: list[int]  # the first layer of each stage after the first

    @property
    def stages(self) -> int:
        return len(self.replicas)

    @property
    def name(self) -> str:
        return "-".join(map(str, self.replicas))

    def ranks(self, stage: int) -> range:
        edges = [0, *accumulate(self.replicas)]
        return range(edges[stage], edges[stage + 1])

    def place(self, rank: int) -> tuple[int, int]:
        """The stage of a rank, and which of its replicas it is."""
        stage = next(s for s in range(self.stages) if rank in self.ranks(s))
        return stage, rank - self.ranks(stage).start

    def layers(self, stage: int, count: int) -> range:
        edges = [0, *self.cuts, count]
        return range(edges[stage], edges[stage + 1])

    def routes(self, rank: int, other_stage: int, rows: int) -> list[tuple[int, slice]]:
        """The ranks of another stage that share rows with this one, and where those lie in its own.

        Both sides list their routes in the order of the rows, so blocking transfers cannot cross.
        """
        stage, replica = self.place(rank)
        own = split(range(rows), self.replicas[stage])[replica]
        theirs = split(range(rows), self.replicas[other_stage])
        shared = [(max(own.start, t.start), min(own.stop, t.stop)) for t in theirs]
        return [
            (peer, slice(start - own.start, stop - own.start))
            for peer, (start, stop) in zip(self.ranks(other_stage), shared, strict=True)
            if start < stop
        ]
