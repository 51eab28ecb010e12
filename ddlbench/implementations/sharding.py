"""Applying torch's fully_shard, for `fsdp` and `mesh`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from ddlbench.core.mesh import Mesh
from ddlbench.implementations.base import Setup, State
from ddlbench.workloads import blocks, deferred


def device_mesh(mesh: Mesh, setup: Setup) -> DeviceMesh:
    """The dimensions are in the order of the ranks, so the last one varies fastest.

    The weights are sharded over `mesh.shards` replicas, and copied from each such group to the
    next. Apart from that of the shards, a dimension of size one is left out.
    """
    copies = mesh.replicas[0] // mesh.shards
    sizes = {"stage": mesh.stages, "replica": copies, "shard": mesh.shards, "tensor": mesh.tensor}
    sizes = {name: size for name, size in sizes.items() if size > 1 or name == "shard"}
    whole = init_device_mesh(setup.config.device, tuple(sizes.values()), mesh_dim_names=(*sizes,))
    for name in sizes:
        setup.world.connect(whole.get_group(name))
    return whole


def shard(
    root: nn.Module,
    whole_mesh: DeviceMesh,
    setup: Setup,
    prepare: Callable[[nn.Module], None] = lambda unit: None,
    **options: Any,
) -> None:
    """Shard the model, or a stage of it, one unit at a time. No more than that is ever whole.

    `prepare` is called on each unit between materialising and sharding it.
    """
    names = whole_mesh.mesh_dim_names or ()
    mesh = whole_mesh[tuple(name for name in names if name in ("replica", "shard"))]
    blocks.keep_weights_in_place(root)
    held = set(root.modules())
    open_blocks = setup.workload.model.traits.open_blocks
    units = [unit for unit in blocks.shards(setup.model, open_blocks) if unit in held]
    is_bf16 = setup.config.precision == "bf16"
    if is_bf16:
        _let_norms_take_bf16_weights(root)
    for unit in [*units, root]:
        deferred.materialise(unit.parameters())
        prepare(unit)
        if is_bf16:
            # The model's own inputs keep their type, as they may be times or targets.
            options["mp_policy"] = MixedPrecisionPolicy(
                torch.bfloat16, reduce_dtype=torch.float32, cast_forward_inputs=unit is not root
            )
        fully_shard(unit, mesh=mesh, **options)
    if setup.mesh.stages == 1 and hasattr(setup.model, "get_output_embeddings"):
        _gather_vocabulary_once(setup.model)


def _gather_vocabulary_once(model: Any) -> None:
    """Spare a Hugging Face model's embeddings and head their second gathering in each step.

    The backward pass begins at the head, and that of an embedding does not read its weight.
    """
    head = model.get_output_embeddings()
    if isinstance(head, FSDPModule):
        head.set_reshard_after_forward(False)
    for module in model.modules():
        if type(module).forward is nn.Embedding.forward and isinstance(module, FSDPModule):
            module.set_unshard_in_backward(False)


def reshard(root: nn.Module) -> None:
    """After an evaluation, the outermost unit still shows its gathered weights."""
    for unit in root.modules():
        if isinstance(unit, FSDPModule):
            unit.reshard()


def gathered(state: State, is_wanted: bool = True) -> State:
    """Whole tensors on the CPU. The device holds only one of them at a time."""
    whole = {}
    for name, value in state.items():
        value = value.full_tensor() if isinstance(value, DTensor) else value
        if is_wanted:
            whole[name] = value.cpu() if isinstance(value, Tensor) else value
    return whole


def _let_norms_take_bf16_weights(root: nn.Module) -> None:
    """torch's kernels refuse bf16 weights beside fp32 statistics, or on a CPU beside fp32 inputs.

    Such a layer computes with an fp32 copy of its gathered weights.
    """
    gathered_weights: dict[nn.Module, dict[str, Any]] = {}

    def widen(norm: nn.Module, inputs: tuple[Any, ...]) -> None:
        if list(norm.buffers()) or any(tensor.dtype == torch.float32 for tensor in inputs):
            weights = {name: it for name, it in norm._parameters.items() if it is not None}
            gathered_weights[norm] = weights
            vars(norm)["_parameters"].update({name: it.float() for name, it in weights.items()})

    def put_back(norm: nn.Module, *_: Any) -> None:
        norm._parameters.update(gathered_weights.pop(norm, {}))

    for module in root.modules():
        if isinstance(module, nn.modules.batchnorm._NormBase | nn.LayerNorm | nn.GroupNorm):
            module.register_forward_pre_hook(widen)
            module.register_forward_hook(put_back, always_call=True)
