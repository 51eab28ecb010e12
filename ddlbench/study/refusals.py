"""Why a configuration cannot be run. Such runs are recorded as `unsupported`, with the reason."""

from ddlbench.core.config import Config
from ddlbench.core.data import Data
from ddlbench.implementations.descriptions import IMPLEMENTATIONS
from ddlbench.study.sites import Site


def refusal(config: Config, site: Site, data: Data | None) -> str | None:
    """The first objection of the implementation, the data or the site, if there is any."""
    reason = IMPLEMENTATIONS[config.implementation].refusal(config)
    if data and not reason:
        reason = _data_refusal(config, data)
    return reason or _site_refusal(config, site)


def too_few_samples(dataset: str, data: Data, batch: int) -> str:
    return f"{dataset} has {data.train} training samples, fewer than a batch of {batch}"


def size_refusal(site: Site, nodes: int, gpus: int) -> str | None:
    """Why no partition takes a job of this many nodes, and this many GPUs in all."""
    if not site.partition or any(partition.holds(nodes, gpus) for partition in site.partition):
        return None
    if not gpus and all(partition.min_gpus for partition in site.partition):
        return f"no partition of {site.name} takes a job without GPUs; set device: cuda"
    size = "1 node" if nodes == 1 else f"{nodes} nodes"
    if gpus:
        size += " and 1 GPU" if gpus == 1 else f" and {gpus} GPUs"
    return f"no partition of {site.name} takes {size}"


def _data_refusal(config: Config, data: Data) -> str | None:
    steps_per_epoch = data.train // config.global_batch
    if steps_per_epoch == 0:
        return too_few_samples(config.dataset, data, config.global_batch)
    if config.evals_per_epoch and not data.held_out:
        return f"the held-out text of {config.dataset} is shorter than one sequence"
    if config.epochs and config.warmup_steps >= config.epochs * steps_per_epoch:
        return f"{config.warmup_steps} warm-up steps leave none to time"
    return None


def _site_refusal(config: Config, site: Site) -> str | None:
    if config.backend == "mpi" and not site.can_start_mpi:
        return "MPI ranks are started by srun, so they need a Slurm site, such as site: slurm"
    if site.nodes and config.nodes > site.nodes:
        kind = " with GPUs" if config.device == "cuda" else ""
        return f"it needs {config.nodes} nodes{kind}, and {site.name} has {site.nodes}"
    gpus_per_node = config.workers_per_node if config.device == "cuda" else 0
    if reason := size_refusal(site, config.nodes, gpus_per_node * config.nodes):
        return reason
    cores_per_node = config.workers_per_node * config.threads
    if site.gpus_per_node and gpus_per_node > site.gpus_per_node:
        needed, available = f"{gpus_per_node} GPUs", site.gpus_per_node
    elif not site.may_oversubscribe_cores and cores_per_node > (site.cores_per_node or 1):
        needed, available = f"{cores_per_node} cores", site.cores_per_node or 1
    else:
        return None
    reason = f"it needs {needed} on a node, and {site.name} has {available}"
    if IMPLEMENTATIONS[config.implementation].one_process:
        reason += f"; {config.implementation} is one process, so it cannot leave a node"
    return reason
