"""How long a warm-up has to be, so that no first pass or first update is timed.

Those are slow for reasons that do not recur: memory is allocated, kernels are loaded and tuned, and
the optimiser makes its state. The analysis uses this too, so it loads nothing heavy.
"""

from ddlbench.core.config import Config
from ddlbench.core.data import Data
from ddlbench.implementations.descriptions import IMPLEMENTATIONS


def most_stages(config: Config) -> int:
    """If the partitioner chooses the layout, there may be as many stages as workers."""
    return len(config.replicas) if config.replicas else config.workers


def fewest_steps(config: Config, data: Data, stages: int) -> int:
    description = IMPLEMENTATIONS.get(config.implementation)
    if description is None or description.one_process:
        # One process has one clock, and that waits for all the stages.
        return 1
    steps = description.rule.warmup_steps(stages, config.microbatches or 1)
    if config.epochs is None:
        return steps
    # All the ranks meet at the first drain, so nothing that came before it can be timed later.
    first_drain = data.train // config.global_batch // (config.evals_per_epoch or 1)
    return min(steps, max(first_drain, 1))
