"""How a job shares out the reading of its data. This models what worker/loading.py does."""

from ddlbench.advisor.measurements import Reader
from ddlbench.core.config import Config
from ddlbench.core.data import BATCHES_AHEAD_PER_THREAD
from ddlbench.core.mesh import Mesh


def reading_speed_up(reader: Reader, config: Config, mesh: Mesh, is_one_process: bool) -> float:
    """How many times as fast the job reads a global batch as a single worker would."""
    if reader == "rank":
        return mesh.replicas[0]
    if reader == "whole batches":
        # Every rank reads all of a batch, and with a single loader.
        return min(config.workers, BATCHES_AHEAD_PER_THREAD) if is_one_process else 1
    if is_one_process:
        return config.workers

    first, last = mesh.ranks(0), mesh.ranks(mesh.stages - 1)
    # A factory's labels come only with their samples, so the last stage reads those again.
    reading_ranks = {*first, *last} if reader == "samples" else set(first)

    def with_borrowed_cores(rank: int) -> float:
        """How many workers' cores this rank reads on. Those that read nothing lend theirs."""
        start = rank - rank % config.workers_per_node
        node = range(start, min(start + config.workers_per_node, config.workers))
        return len(node) / len(reading_ranks.intersection(node))

    # The outermost ranks have the fewest neighbours that could lend them cores.
    of_inputs = mesh.replicas[0] * with_borrowed_cores(first[0])
    if reader == "files":
        return of_inputs
    return min(of_inputs, mesh.replicas[-1] * with_borrowed_cores(last[-1]))
