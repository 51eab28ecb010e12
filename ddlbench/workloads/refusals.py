"""Why an inspected model cannot be run as a configuration asks. Only planning imports this."""

from torch import nn

from ddlbench.core.config import Config
from ddlbench.core.mesh import Mesh, Share
from ddlbench.core.options import TRAINING
from ddlbench.workloads.blocks import blocks
from ddlbench.workloads.inspected import Inspection


def refusal(inspection: Inspection, config: Config, mesh: Mesh, one_process: bool) -> str | None:
    """`one_process` is whether one process drives all stages, and splits the batch by itself."""
    if config.layout and (reason := _refusal_to_cut(inspection, config, one_process)):
        return reason
    module = inspection.module
    if config.recomputes and not config.layout and module is not None and not blocks(module):
        return f"{config.model} has no blocks of layers to recompute"
    if config.phase != TRAINING:
        return None
    # If the partitioner is to choose, there may be as few as one replica.
    replicas = max(mesh.replicas) if config.replicas else 1
    if config.global_batch // config.passes // replicas == 1 and inspection.fault_on_one_sample:
        key = "microbatches" if config.microbatches else "accumulation"
        remedy = f"lower {key} or workers" if config.passes > 1 else "use fewer workers"
        return (
            f"a pass would have only one sample; {remedy}, or raise batch_size. With one, "
            f"{inspection.fault_on_one_sample}"
        )
    return _refusal_to_evaluate(inspection, config, replicas) if config.evals_per_epoch else None


def _refusal_to_evaluate(inspection: Inspection, config: Config, replicas: int) -> str | None:
    workload = inspection.workload
    if inspection.evaluation_refusal:
        return f"{config.model} cannot be evaluated: {inspection.evaluation_refusal}"
    is_scored_by_loss = workload.model.scoring.pooling == "loss"
    if is_scored_by_loss and config.target is not None and not workload.model.scoring.own_loss:
        return "target needs a score, but there is no accuracy to compute; return a metric"
    held_out = workload.data.held_out
    batch_sizes = {min(config.global_batch, held_out), held_out % config.global_batch}
    sizes = {
        len(part)
        for size in batch_sizes
        for replica in {0, replicas - 1}
        for part in Share(replica, replicas, config.passes).samples(size)
    }
    if 1 in sizes and (fault := inspection.fault_on_one_held_out_sample):
        return f"a held-out batch would have only one sample; change batch_size. With one, {fault}"
    return None


def _refusal_to_cut(inspection: Inspection, config: Config, one_process: bool) -> str | None:
    data = inspection.workload.data
    if data.is_ragged and not one_process:
        return (
            f"{config.implementation} sends tensors of a fixed shape between its stages, but with "
            "`collate` each batch may have another; pad the samples in the dataset instead"
        )
    layers = inspection.layers
    if isinstance(layers, str):
        return layers
    if one_process and not inspection.is_batch_first:
        return (
            f"{config.implementation} needs the samples along the first axis of all the model's "
            "inputs and outputs, which must be tensors"
        )
    stages = len(config.replicas or [])
    if stages > len(layers):
        reason = f"{stages} stages are more than the {len(layers)} layers of {config.model}"
        if _has_tied_weights(layers.model):
            reason += "; no cut can part its tied weights"
        return reason
    if config.cuts and config.cuts[-1] >= len(layers):
        return f"cut {config.cuts[-1]} is past the {len(layers)} layers of {config.model}"
    return None


def _has_tied_weights(module: nn.Module) -> bool:
    with_repeats = list(module.named_parameters(remove_duplicate=False))
    return len(with_repeats) > len(list(module.parameters()))
