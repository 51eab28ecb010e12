"""Why an inspected model cannot be run as a configuration asks. Only planning imports this."""

from itertools import pairwise

from torch import nn

from ddlbench.core.config import Config
from ddlbench.core.data import Model
from ddlbench.core.mesh import Mesh, Share
from ddlbench.core.options import TENSOR_PARALLEL, TRAINING
from ddlbench.core.schedules import Rule
from ddlbench.workloads.block_layers import share_a_layer
from ddlbench.workloads.blocks import blocks
from ddlbench.workloads.cutters import has_tied_weights
from ddlbench.workloads.inspected import Inspection
from ddlbench.workloads.stage import parted_weights


def refusal(
    inspection: Inspection, config: Config, model: Model, mesh: Mesh, one_process: bool, rule: Rule
) -> str | None:
    """`one_process` is whether one process drives all stages, and splits the batch by itself."""
    if config.layout and (
        reason := _refusal_to_cut(inspection, config, model, mesh, one_process, rule)
    ):
        return reason
    module = inspection.module
    slices = config.value_of(TENSOR_PARALLEL) or 1
    if slices > 1 and (reason := inspection.refusal_to_slice(slices)):
        return reason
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


def _refusal_to_cut(
    inspection: Inspection, config: Config, model: Model, mesh: Mesh, one_process: bool, rule: Rule
) -> str | None:
    data = inspection.workload.data
    if data.is_ragged and not one_process:
        return (
            f"{config.implementation} sends tensors of a fixed shape between its stages, but with "
            "`collate` each batch may have another; pad the samples in the dataset instead"
        )
    layers = inspection.cutters.layers(model.is_cut_by_blocks)
    if isinstance(layers, str):
        if one_process and inspection.model.is_cut_by_blocks:
            return (
                f"{config.implementation} needs a trace, unlike the other pipelines, but {layers}"
            )
        return layers
    if one_process and not inspection.is_batch_first:
        return (
            f"{config.implementation} needs the samples along the first axis of all the model's "
            "inputs and outputs, which must be tensors"
        )
    stages = len(config.replicas or []) * mesh.chunks
    if model.is_built_in and config.workers > 1 and stages != 1 and _has_one_layer(layers.model):
        return f"{config.model} has only one layer with weights, so a pipeline has nothing to cut"
    if stages > len(layers):
        reason = f"{stages} stages are more than the {len(layers)} layers of {config.model}"
        if not model.is_cut_by_blocks and has_tied_weights(layers.model):
            reason += "; no cut of a trace can part its tied weights"
        return reason
    if config.cuts and config.cuts[-1] >= len(layers):
        return f"cut {config.cuts[-1]} is past the {len(layers)} layers of {config.model}"
    if model.is_cut_by_blocks and config.workers > 1 and stages != 1:
        # If the partitioner is to choose, it may cut anywhere.
        parts = inspection.cutters.one_by_one(by_blocks=True)
        if config.cuts:
            parts = [layers.stage(range(*it)) for it in pairwise([0, *config.cuts, len(layers)])]
        return _refusal_to_part(layers.model, parts, config, model, mesh, rule)
    return None


def _has_one_layer(module: nn.Module) -> bool:
    return len({name.rpartition(".")[0] for name, _ in module.named_parameters()}) == 1


def _refusal_to_part(
    module: nn.Module, stages: list[nn.Module], config: Config, model: Model, mesh: Mesh, rule: Rule
) -> str | None:
    names = {weight: name for name, weight in module.named_parameters()}
    tied = [names[weight] for weight in parted_weights(stages)]
    if tied and not rule.can_part_tied_weights:
        return (
            f"several stages would train {tied[0]}, but those of {config.implementation} use "
            "weights of different ages; use pipedream-2bw, or freeze that weight with lora"
        )
    if sparse := set(tied).intersection(model.traits.sparse_gradients):
        return f"several stages would train {min(sparse)}, whose sparse gradient cannot be sent"
    # The stages of one worker can each have a copy of a tied weight, but not of a whole layer.
    if mesh.chunks > 1 and share_a_layer(stages):
        return f"{config.model} uses one layer in several stages, which cannot be interleaved"
    return None
